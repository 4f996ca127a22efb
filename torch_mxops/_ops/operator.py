"""Registers an op, and routes each call to its kernel, its autograd Function or plain torch."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _AutoDispatchBelowAutograd, is_grad_enabled  # type: ignore[attr-defined]
from torch._C._functorch import peek_interpreter_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from torch_mxops._native import has_kernels

AnyFunction = Callable[..., Any]
LIBRARY = torch.library.Library("torch_mxops", "DEF")
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
Gradients = tuple[Tensor | None, ...]
# Pads what a backward returns: autograd ignores Nones beyond the last argument.
NO_MORE: Gradients = (None,) * 13
_ERRORS = {
    "torch_mxops: failed to allocate": torch.OutOfMemoryError,
    "torch_mxops: bad argument": ValueError,
}


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is active. Neither can see through a kernel."""
    return peek_interpreter_stack() is not None or forward_ad._current_level >= 0


def is_distributed(x: object) -> bool:
    if type(x) in PLAIN_TENSORS:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def _with_defaults(function: AnyFunction, schema: torch.FunctionSchema) -> AnyFunction:
    """The dispatcher drops trailing arguments that equal their defaults."""
    defaults = tuple(argument.default_value for argument in schema.arguments)
    return lambda *args: function(*args, *defaults[len(args) :])


def kernel_of(op: Any) -> Callable[[tuple[Any, ...]], Any]:
    """Calls the op below autograd. Some torch releases turn any C++ error into a RuntimeError."""
    dispatch = op._op

    def kernel(args: tuple[Any, ...]) -> Any:
        try:
            with _AutoDispatchBelowAutograd():
                return dispatch(*args)
        except RuntimeError as error:
            for prefix, kind in _ERRORS.items():
                if str(error).startswith(prefix):
                    raise kind(str(error)) from None
            raise

    return kernel


def define(
    schema: str,
    *,
    fake: AnyFunction,
    composite: AnyFunction,
    save: AnyFunction | None = None,
    backward: AnyFunction | None = None,
    lead: int = 0,
) -> AnyFunction:
    """Registers torch.ops.torch_mxops.<name>, and returns a quicker way to call it.

    `composite` is the op in plain torch. It serves transforms, devices without kernels, and
    derivatives of an op that has no `backward`. `save(ctx, result, *args)` prepares for
    `backward(ctx, *gradients)`, which is that of an autograd Function.
    Argument `lead` is the tensor that decides the route.
    """
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.torch_mxops, name).default

    composite = _with_defaults(composite, op._schema)

    kernel = kernel_of(op)
    differentiate = _function_for(name, kernel, save, backward) if save and backward else composite

    def route(*args: Any) -> Any:
        if is_transformed() or not has_kernels(args[lead]):
            return composite(*args)
        if is_grad_enabled() and _any_requires_grad(*args):
            return differentiate(*args)
        return kernel(args)

    # Shorter calls have no tensor but the first.
    tensors = [
        i for i, argument in enumerate(op._schema.arguments) if "Tensor" in str(argument.type)
    ]
    alone = tensors[1] if len(tensors) > 1 else len(op._schema.arguments)

    def call(*args: Any) -> Any:
        x = args[lead]
        if type(x) in PLAIN_TENSORS and not is_dynamo_compiling():
            # `route`, spelled out for the common case: on tiny tensors each Python call shows.
            if (
                not x.is_cpu
                or peek_interpreter_stack() is not None
                or forward_ad._current_level >= 0
            ):
                return route(*args)
            learns = x.requires_grad or (len(args) > alone and _any_requires_grad(*args))
            return differentiate(*args) if learns and is_grad_enabled() else kernel(args)
        if is_distributed(x):
            from torch_mxops import _sharded_tokens, _sharding

            rule = _sharded_tokens.token if name == "token" else getattr(_sharding, name)
            return _with_defaults(rule, op._schema)(*args)
        return op(*args)

    LIBRARY.impl(name, route, "Autograd")
    for key in ("CompositeExplicitAutograd", "FuncTorchBatchedDecomposition"):
        LIBRARY.impl(name, composite, key)
    torch.library.register_fake(op, _with_defaults(fake, op._schema), lib=LIBRARY)
    return call


def _function_for(
    name: str, kernel: AnyFunction, save: AnyFunction, backward: AnyFunction
) -> AnyFunction:
    def forward(ctx: Any, *args: Any) -> Any:
        result = kernel(args)
        save(ctx, result, *args)
        return result

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(f"Mx{name.title()}", (torch.autograd.Function,), methods)
    # Function.apply itself only adds the torch.func checks, which `route` has already made.
    return super(torch.autograd.Function, function).apply  # type: ignore[arg-type,misc]
