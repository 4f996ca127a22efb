"""Decides what serves a call. The first line that applies wins.

a DTensor                                          the family's sharding rule
a foreign tensor, ONNX export or torch.jit.trace   torch's built-ins
torch.compile or torch.export                      the registered op, which goes on below
torch.func, forward AD, a device without kernels   the composition
a gradient is needed                               the autograd Function
anything else                                      the kernel
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from torch_mxops._native import has_kernels
from torch_mxops._ops.compile_cache import tag_cache_key
from torch_mxops._ops.errors import with_promised_type
from torch_mxops._ops.subclasses import PLAIN_TENSORS, is_distributed, is_foreign
from torch_mxops._torch_internals import (
    BelowAutograd,
    arguments_of,
    direct_call,
    has_function_mode,
    is_transformed,
    jit_tracing_state,
)

AnyFunction = Callable[..., Any]
Gradients = tuple[Tensor | None, ...]
LIBRARY = torch.library.Library("torch_mxops", "DEF")


def is_exporting_onnx() -> bool:
    # torch.onnx is slow to import, and is not at work unless someone has imported it.
    return (
        not is_dynamo_compiling() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
    )


def _tensor_positions(types: Sequence[object]) -> list[int]:
    return [position for position, kind in enumerate(types) if "Tensor" in str(kind)]


class Routed:
    """A function that is made of our ops, with its forms for calls that they cannot serve.

    `builtin` has the same meaning in the plainest torch ops.
    """

    def __init__(self, ordinary: AnyFunction, *, builtin: AnyFunction) -> None:
        self.ordinary = ordinary
        self.builtin = builtin
        self.sharded = builtin
        parameters = inspect.signature(ordinary).parameters.values()
        self._tensors = _tensor_positions([parameter.annotation for parameter in parameters])

    def register_sharding(self, rule: AnyFunction) -> AnyFunction:
        """A decorator for the form that takes DTensors. Without one, torch's own rules apply."""
        self.sharded = rule
        return rule

    def __call__(self, *args: Any) -> Any:
        for position in self._tensors:
            x = args[position]
            if x is not None and (type(x) not in PLAIN_TENSORS or x.is_nested):
                return self._form_for(args)(*args)
        return self.builtin(*args) if jit_tracing_state() else self.ordinary(*args)

    def _form_for(self, args: Sequence[Any]) -> AnyFunction:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if any(is_distributed(x) for x in tensors):
            return self.sharded
        if any(is_foreign(x) for x in tensors) or is_exporting_onnx() or jit_tracing_state():
            return self.builtin
        return self.ordinary


class Operator(Routed):
    """Registers torch.ops.torch_mxops.<name>. Calling this object is a quicker way to call it.

    Each of these takes all of the schema's arguments, by position:

    - `fake` makes empty results of the right shapes, dtypes and layouts.
    - `composite` is the op in plain torch, as accurate as the kernel, and differentiable.
    - `builtin` is the op as a torch user would write it. By default it is `composite`.
    - `implementation` is for an op that has no compiled kernel of its own.

    `autograd` is a Function whose forward calls this object's `kernel`. Without one, `composite`
    gives the derivatives.
    """

    def __init__(
        self,
        schema: str,
        *,
        fake: AnyFunction,
        composite: AnyFunction,
        builtin: AnyFunction | None = None,
        implementation: AnyFunction | None = None,
        autograd: type[torch.autograd.Function] | None = None,
    ) -> None:
        LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        name = schema.partition("(")[0]
        base_name, _, overload = name.partition(".")
        self.op = getattr(getattr(torch.ops.torch_mxops, base_name), overload or "default")
        arguments = arguments_of(self.op)
        self._names = [argument.name for argument in arguments]
        self._defaults = tuple(argument.default_value for argument in arguments)
        self._no_gradients = (None,) * len(arguments)
        types = [argument.type for argument in arguments]
        self._tensors_among = [_tensor_positions(types[:count]) for count in range(len(types) + 1)]

        super().__init__(
            lambda *args: self.op(*args), builtin=self._with_defaults(builtin or composite)
        )
        self.composite = self._with_defaults(composite)
        self.kernel = _below_autograd(self.op)
        self._untraced_kernel = implementation or self.kernel
        self._differentiate = _apply_of(autograd) if autograd else self.composite
        self._fake = self._with_defaults(fake)

        LIBRARY.impl(name, self._on_autograd_key, "Autograd")
        LIBRARY.impl(
            name, self._with_defaults(implementation or composite), "CompositeExplicitAutograd"
        )
        LIBRARY.impl(name, self.composite, "FuncTorchBatchedDecomposition")
        torch.library.register_fake(self.op, self._on_fake_tensors, lib=LIBRARY)

    def __call__(self, *args: Any) -> Any:
        """Trailing arguments may be left to their defaults."""
        if is_dynamo_compiling() or jit_tracing_state():
            return self._form_for(args)(*args)
        needs_gradient = False
        for position in self._tensors_among[len(args)]:
            if args[position] is not None:
                x = args[position]
                if type(x) not in PLAIN_TENSORS or x.is_nested:
                    return self._form_for(args)(*args)
                needs_gradient = needs_gradient or x.requires_grad
        # `_on_autograd_key` again, without the dispatcher: on tiny tensors each Python call shows.
        if is_transformed() or not (x.is_cpu or has_kernels(x)):
            return self.composite(*args)
        if needs_gradient and is_grad_enabled():
            return self._differentiate(*args)
        return self._untraced_kernel(*args)

    def input_gradient(self, gradient: Tensor | None) -> Gradients:
        """What the Function's backward returns if only the first argument has a gradient."""
        return (gradient, *self._no_gradients)

    def gradients(self, **by_name: Tensor | None) -> Gradients:
        """What the Function's backward returns, from the gradients of the arguments named."""
        return tuple(map(by_name.get, self._names))

    def register_sharding(self, rule: AnyFunction) -> AnyFunction:
        super().register_sharding(self._with_defaults(rule))
        return rule

    def _on_autograd_key(self, *args: Any) -> Any:
        """Compiled code comes this way at each call, so ordinary tensors are asked the least."""
        x, is_traced, needs_gradient = args[0], bool(jit_tracing_state()), False
        for position in reversed(self._tensors_among[len(args)]):  # x ends as the first
            if args[position] is not None:
                x = args[position]
                is_traced |= type(x) not in PLAIN_TENSORS
                needs_gradient |= x.requires_grad
        if is_traced and is_exporting_onnx():  # of a program that was exported before
            return self.builtin(*args)
        if is_transformed() or not has_kernels(x):
            return self.composite(*args)
        if needs_gradient and is_grad_enabled():
            return self._differentiate(*args)
        return self.kernel(*args)

    def _on_fake_tensors(self, *args: Any) -> Any:
        tag_cache_key()
        return self._fake(*args)

    def _with_defaults(self, function: AnyFunction) -> AnyFunction:
        """The dispatcher, too, drops trailing arguments that equal their defaults."""
        defaults = self._defaults
        return lambda *args: function(*args, *defaults[len(args) :])


def _below_autograd(op: Any) -> AnyFunction:
    dispatch = direct_call(op)

    def kernel(*args: Any) -> Any:
        try:
            with BelowAutograd():
                return op(*args) if has_function_mode() else dispatch(*args)
        except Exception as error:
            if promised := with_promised_type(error):
                raise promised from None
            raise

    return kernel


def _apply_of(function: type[torch.autograd.Function]) -> AnyFunction:
    """Function.apply itself only adds the torch.func checks, which the routing has already made."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
