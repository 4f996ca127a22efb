"""Checks torch's version, and holds every private torch name that the package uses.

Each is looked up here, at import, so a torch that lacks one fails at once and says so.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

if torch.__version__ < "2.11.0a0":
    raise ImportError(
        f"torch_mxops needs torch 2.11 or later, and found {torch.__version__}. "
        "Run `pip install --upgrade torch`."
    )

try:
    from torch._subclasses.fake_tensor import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.autograd import forward_ad
    from torch.utils import _python_dispatch

    _C: Any = torch._C

    # No public function tells this.
    _is_under_torch_func = _C._are_functorch_transforms_active
    # Reaches an op's kernel without passing through its Autograd key again.
    BelowAutograd = _C._AutoDispatchBelowAutograd
    # Calling an op asks each argument, None included, for a __torch_function__. This does not.
    _call_boxed = _C._dispatch_call_boxed
    has_function_mode = _C._is_torch_function_mode_enabled
    # What torch's tracers put in a tensor's place. They record any registered op.
    TRACER_TENSORS = (FakeTensor, FunctionalTensor)
    # A check of a tensor's values that neither waits for the device nor breaks a graph.
    assert_async = torch._assert_async
    # The public indices() and values() refuse a COO tensor with duplicates.
    coo_indices, coo_values = torch.Tensor._indices, torch.Tensor._values
    # The dim that torch.nn.Softmax(dim=None) takes, with its warning.
    implicit_softmax_dim = torch.nn.functional._get_softmax_dim  # type: ignore[attr-defined]
    # Their public forms cost several times as much, which shows on tiny tensors.
    is_any_autocast_enabled = _C._is_any_autocast_enabled
    jit_tracing_state = _C._get_tracing_state
    # Keeps a question about the hardware out of a trace.
    outside_dispatch_modes = _python_dispatch._disable_current_modes
    # Other modes, selective checkpointing among them, expect to see only the ops that were called.
    dispatch_mode_count = _C._len_torch_dispatch_stack
    # Makes a tensor that sees its fellow operands after autocast has cast them.
    make_subclass = torch.Tensor._make_subclass

    # For kernels that stand in for torch's, underneath autograd.
    CPU_KEYS = _C.DispatchKeySet(torch.DispatchKey.CPU)
    WithoutTorchFunction = _C.DisableTorchFunction
    share_memory = _C._is_alias_of
    _convolution_backend = _C._select_conv_backend
    _layout_of_backend = _C._conv_determine_backend_memory_format
    _eval_frame = _C._dynamo.eval_frame
    _SKIP, _COMPILE = _eval_frame._FrameAction.SKIP, _eval_frame._FrameAction.DEFAULT

    # For accelerate(), which follows its forward pass into backward.
    next_node_number = _C._autograd._get_sequence_nr
    current_node = _C._current_autograd_node
    current_backward = _C._current_graph_task_id  # -1 outside any
    after_backward = torch.autograd.Variable._execution_engine.queue_callback
    _top_saved_tensors_hooks = _C._autograd._top_saved_tensors_default_hooks

    # Only looked for here. The functions below read them.
    _ATTRIBUTES = (
        _eval_frame._FrameExecStrategy,
        _eval_frame.set_code_exec_strategy,
        forward_ad._current_level,
        torch.autograd.graph.Node._sequence_nr,
        torch.ops.aten.mm.default._handle.redispatch_boxed,
        torch.ops.aten.mm.default._schema,
    )
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"this release of torch_mxops does not work with torch {torch.__version__}, which lacks a "
        f"private name that it needs ({error}). Upgrade torch_mxops, or install an earlier torch."
    ) from error


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is active. Neither can see through a kernel."""
    return _is_under_torch_func() or forward_ad._current_level >= 0


def direct_call(op: Any) -> Callable[..., Any]:
    """The op, straight into the dispatcher. No __torch_function__ sees the call."""
    return partial(_call_boxed, op._handle)


def arguments_of(op: Any) -> list[Any]:
    """The names, types and defaults in an op's schema."""
    return op._schema.arguments


def node_number(node: Any) -> int:
    """Autograd numbers its nodes in the order in which it makes them."""
    return node._sequence_nr()


def redispatch(op: Any) -> Callable[..., Any]:
    """Calls the op's kernel for a set of dispatch keys, which comes before the op's arguments."""
    return op._handle.redispatch_boxed


def cpu_kernel(op: Any) -> Callable[..., Any]:
    """The op's kernel for dense CPU tensors, with nothing in between."""
    return partial(redispatch(op), CPU_KEYS)


def convolution_layout(
    x: torch.Tensor, weight: torch.Tensor, *geometry: Any
) -> torch.memory_format:
    """That of torch's results. `geometry` is the arguments of aten.convolution after the bias."""
    return _layout_of_backend(x, weight, _convolution_backend(x, weight, None, *geometry))


def is_within_checkpoint() -> bool:
    """Whether a function is running under non-reentrant activation checkpointing."""
    hooks = _top_saved_tensors_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def _skip_frame(function: Function, callees: Any) -> Function:
    strategy = _eval_frame._FrameExecStrategy(_SKIP, callees)
    _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def hide_from_compiler(function: Function) -> Function:
    """Called from uncompiled code, neither the function nor what it calls is compiled.

    torch.compiler.disable would import the compiler, which takes seconds, and slow each call.
    """
    return _skip_frame(function, callees=_SKIP)


def run_uncompiled(function: Function) -> Function:
    """As `hide_from_compiler`, but what the function calls is compiled."""
    return _skip_frame(function, callees=_COMPILE)
