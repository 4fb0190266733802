"""Every private name of PyTorch's that Tilewise uses. Importing this does not import PyTorch.

Eager calls only gain speed by them, and take a slower, public way where one is missing.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _find(path: str) -> Any:
    """What a dotted path names under `torch`, or None."""
    found: Any = sys.modules["torch"]
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


# Eager calls


def watchers() -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Tests of whether a tracer, and whether a mode, may be watching every operator.

    Where there is no telling, one may be: the call then goes through our operator, which is right
    in any case.
    """
    is_tracing, modes = _find("_C._is_tracing"), _find("_C._len_torch_dispatch_stack")
    return is_tracing or (lambda: True), modes or (lambda: True)


def transform_test() -> Callable[..., Any]:
    """A test of whether forward-mode autograd or torch.func is at work on some tensors."""
    torch, forward_ad = sys.modules["torch"], _find("autograd.forward_ad")
    are_active = _find("_C._are_functorch_transforms_active")
    if are_active and hasattr(forward_ad, "_current_level"):
        return lambda _: forward_ad._current_level >= 0 or are_active()
    return lambda values: any(
        torch.func.debug_unwrap(it, recurse=False) is not it
        or forward_ad.unpack_dual(it).tangent is not None
        for it in values
        if isinstance(it, torch.Tensor)
    )


def allocator(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Callable[[], Any]:
    """What makes such a tensor on the CPU. torch.compile's own way takes half the time."""
    if quick := _find("_C._dynamo.guards._empty_strided_cpu"):
        return partial(quick, shape, strides, dtype)
    return partial(_find("empty_strided"), shape, strides, dtype=dtype, device="cpu")


def is_old_batch(tensor: Any) -> bool:
    test = _find("_C._functorch.is_legacy_batchedtensor")
    return bool(test and test(tensor))


def is_zero_tensor(tensor: Any) -> bool:
    """Autograd has a kind of zero tensor that owns no memory."""
    return hasattr(tensor, "_is_zerotensor") and bool(tensor._is_zerotensor())


def current_stream(device: int) -> int:
    # What torch.compile's own code calls. torch.cuda.current_stream builds an object first.
    torch = sys.modules["torch"]
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    handle: int = raw(device) if raw else torch.cuda.current_stream(device).cuda_stream
    return handle


def forward_mode_switch() -> Any:
    """A context manager that takes True or False, or None if there is none."""
    return _find("autograd.forward_ad._set_fwd_grad_enabled")


# torch.compile traces into every Python function that a model calls, but can't follow NumPy's
# dtypes or LLVM.

_results = SimpleNamespace()


def skip_when_compiling(function: Callable[..., Any]) -> None:
    """Between its graphs, the compiler must leave this function alone, with all that it calls."""
    names = ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP")
    mark, strategy, skip = found = [_find(f"_C._dynamo.eval_frame.{name}") for name in names]
    if None not in found:
        mark(function.__code__, strategy(skip, skip))


def replace_when_compiling(function: Callable[..., Any], stand_in: Callable[..., Any]) -> None:
    vars(function)["_torchdynamo_inline"] = stand_in


def constant_when_compiling(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`: it runs once, and must return plain data.

    In PyTorch 2.11 it takes only plain data too, so a kernel goes in as its token.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def object_when_compiling(function: _Function) -> _Function:
    """The same for a function that returns any object. Ordinary calls pay nothing for it."""

    @constant_when_compiling
    def store(*arguments: Any, **options: Any) -> str:
        result = function(*arguments, **options)
        name = f"at_{id(result)}"
        setattr(_results, name, result)
        return name

    def look_up(*arguments: Any, **options: Any) -> Any:
        return getattr(_results, store(*arguments, **options))

    replace_when_compiling(function, look_up)
    return function


# The back end of torch.compile. PyTorch documents these for back ends, but under private names.


class Argument(NamedTuple):
    name: str
    value: Any
    # Whether it is a size, an index or a list of them, and no number to compute with.
    is_size: bool


def arguments_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Argument]:
    """All of an op's arguments, defaults included, in the order of its schema."""
    return [
        Argument(
            it.name,
            args[place] if place < len(args) else kwargs.get(it.name, it.default_value),
            "int" in str(it.type),
        )
        for place, it in enumerate(op._schema.arguments)
    ]


def mutates(op: Any) -> bool:
    return hasattr(op, "_schema") and bool(op._schema.is_mutable)


def hint_of(symbol: Any) -> Any:
    """Unlike `int`, this does not tie the graph to the value."""
    return symbol.node.hint


def decompositions_of(ops: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    return dict(import_module("torch._decomp").get_decompositions(ops))


def aot_backend(inference: Any, forward: Any, backward: Any, decompositions: Any) -> Any:
    """From compilers of graphs of ATen ops, which are free of mutation, to a back end."""
    return import_module("torch._dynamo.backends.common").aot_autograd(
        inference_compiler=inference,
        fw_compiler=forward,
        bw_compiler=backward,
        decompositions=decompositions,
        partition_fn=_partition,
    )


@contextmanager
def resizing_kept_whole() -> Iterator[None]:
    """Tracing would turn `interpolate` into dozens of gathers, far slower than its own kernel."""
    aten, keys = _find("ops.aten"), _find("_C.DispatchKey")
    packets = [getattr(aten, name) for name in dir(aten) if "upsample" in name]
    ops = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    before = [dict(op.py_kernels) for op in ops]
    for op in ops:
        for key in (keys.Autograd, keys.CompositeImplicitAutograd):
            op.py_kernels.pop(key, None)
        op._dispatch_cache.clear()
    try:
        yield
    finally:
        for op, kernels in zip(ops, before, strict=True):
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()


def _partition(joint: Any, *arguments: Any, **options: Any) -> Any:
    """Autograd detaches what it saves, and the partitioner would then never compute that again."""
    detach = _find("ops.aten.detach.default")
    for node in joint.graph.find_nodes(op="call_function", target=detach):
        if all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(node.args[0])
            joint.graph.erase_node(node)
    joint.recompile()
    partitioners = import_module("torch._functorch.partitioners")
    return partitioners.min_cut_rematerialization_partition(joint, *arguments, **options)


def as_compiled(module: Any) -> Any:
    """It takes its arguments as a list, and frees each after its last use."""
    module.graph.set_codegen(_find("fx.graph._BoxedCodeGen")())
    module.recompile()
    run = partial(module.forward)
    vars(run)["_boxed_call"] = True
    return run


def cpu_library() -> ctypes.CDLL:
    """It has the C functions of PyTorch's stable ABI."""
    folder = Path(sys.modules["torch"].__path__[0], "lib")
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
    return ctypes.CDLL(str(folder / name.get(sys.platform, "libtorch_cpu.so")))
