"""Every private name of PyTorch's that Tilewise uses. Importing this does not import PyTorch.

Eager calls only gain speed by them, and take a slower, public way where one is missing.
"""

import ctypes
import math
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
        torch.func.debug_unwrap(value, recurse=False) is not value
        or forward_ad.unpack_dual(value).tangent is not None
        for value in values
        if isinstance(value, torch.Tensor)
    )


def allocator() -> Callable[[tuple[int, ...], tuple[int, ...], Any], Any]:
    """What makes a tensor on the CPU. torch.compile's own way takes half the time."""
    public = _find("empty_strided")
    return _find("_C._dynamo.guards._empty_strided_cpu") or (
        lambda shape, strides, dtype: public(shape, strides, dtype=dtype, device="cpu")
    )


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


def recompile_unless(holds: Callable[[], bool], description: str) -> None:
    """While a graph is being captured: it serves only those calls at which this is true."""
    guards, sources = (import_module(f"torch._dynamo.{name}") for name in ("guards", "source"))

    def install(builder: Any, _: object) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["holds()"], [description], {"holds": holds})

    guards.install_guard(sources.GlobalStateSource().make_guard(install))


def constant_when_compiling(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`: it runs once, and must return plain data.

    In PyTorch 2.11 it takes only plain data too, so a kernel goes in as its token.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def object_when_compiling(function: _Function) -> _Function:
    """As `constant_when_compiling`, for any result. Ordinary calls pay nothing for it."""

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
    # Whether it is a size, or a list of them, and no axis.
    is_symbolic_size: bool


def arguments_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Argument]:
    """All of an op's arguments, defaults included, in the order of its schema."""
    return [
        Argument(
            formal.name,
            args[place] if place < len(args) else kwargs.get(formal.name, formal.default_value),
            "int" in str(formal.type),
            "SymInt" in formal.real_type.str(),
        )
        for place, formal in enumerate(op._schema.arguments)
    ]


def mutates(op: Any) -> bool:
    return hasattr(op, "_schema") and bool(op._schema.is_mutable)


def hint_of(symbol: Any) -> Any:
    """The symbol's present value. Unlike `int`, this does not tie the graph to it."""
    return symbol.node.hint


def symbols_in(number: Any) -> list[str]:
    return sorted(map(str, number.node.expr.free_symbols))


def formula_of(number: Any) -> Callable[..., int]:
    """A symbolic integer, as a function of its `symbols_in`."""
    text = import_module("torch.utils._sympy.printers").PythonPrinter().doprint(number.node.expr)
    formula: Callable[..., int] = eval(
        f"lambda {', '.join(symbols_in(number))}: {text}",
        {"math": math, "torch": sys.modules["torch"], "__name__": __name__},
    )
    formula.__name__ = "size"
    return formula


def storage_key(tensor: Any) -> int:
    """It is the same for the tensors that share memory, fake ones too."""
    return int(tensor.untyped_storage()._cdata)


def reinterpreter() -> Callable[[Any, tuple[int, ...], tuple[int, ...], int], Any]:
    """As `as_strided`, with an offset from the tensor's own, and unknown to autograd."""
    return _find("_C._dynamo.guards._reinterpret_tensor")  # type: ignore[no-any-return]


def profiler() -> Any:
    """Its `_is_profiler_enabled` is the quickest way to know."""
    return _find("autograd.profiler")


def is_gradient(argument: Any) -> bool:
    """Whether a backward graph's argument comes from the caller, and not from the forward graph."""
    return "tangents" in argument.name


def decompositions_of(ops: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    return dict(import_module("torch._decomp").get_decompositions(ops))


def aot_backend(
    inference: Any, forward: Any, backward: Any, decompositions: Any, partition: Any
) -> Any:
    """A back end made of compilers for graphs of ATen ops. Updates are copies at their end."""
    return import_module("torch._dynamo.backends.common").aot_autograd(
        inference_compiler=inference,
        fw_compiler=forward,
        bw_compiler=backward,
        decompositions=decompositions,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )


@contextmanager
def traced_as(forms: Mapping[Any, Callable[..., Any] | None]) -> Iterator[None]:
    """Tracing has forms of its own for some ops, ahead of autograd. Replace them, or have none."""
    keys = [_find(f"_C.DispatchKey.{name}") for name in ("Autograd", "CompositeImplicitAutograd")]
    before = {op: dict(op.py_kernels) for op in forms}
    for op, form in forms.items():
        for key in keys:
            if op.py_kernels.pop(key, None) and form:
                op.py_kernels[key] = form
        op._dispatch_cache.clear()
    try:
        yield
    finally:
        for op, kernels in before.items():
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()


@contextmanager
def rewritten(rewrites: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Behind autograd, each op is traced as its rewrite, unless that gives NotImplemented."""
    functional = import_module("torch._subclasses.functional_tensor").FunctionalTensorMode

    def trace(op: Any, mode: Any, /, *args: Any, **kwargs: Any) -> Any:
        with mode:
            results = rewrites[op](*args, **kwargs)
            if results is NotImplemented:  # The dispatcher lets a subclass of tensors go first.
                return op._op_dk(_find("_C.DispatchKey.Python"), *args, **kwargs)
            return results

    for op in rewrites:
        op.python_key_table[functional] = partial(trace, op)
        op._dispatch_cache.clear()
    try:
        yield
    finally:
        for op in rewrites:
            op.python_key_table.pop(functional, None)
            op._dispatch_cache.clear()


def tracing_context() -> Any:
    """Dynamo's, or a new one for a graph that someone hands to the back end themselves."""
    guards = _find("_guards")
    if (context := guards.TracingContext.try_get()) is None:
        shapes = import_module("torch.fx.experimental.symbolic_shapes").ShapeEnv()
        fakes = _find("_subclasses.FakeTensorMode")(shape_env=shapes, static_shapes=True)
        context = guards.TracingContext(fakes)
    return guards.tracing(context)


@contextmanager
def fake_results_mended(mend: Callable[..., Any]) -> Iterator[None]:
    """The graph's fake tensors take `mend(op, args, kwargs, results)` for an op's results.

    A decomposition would not do: the pass that finds which results alias runs without them.
    """
    mode = _find("_guards.detect_fake_mode")()
    dispatch = mode.dispatch

    def mending(op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mode.dispatch = dispatch  # The ops by which PyTorch works out this one's shape are its own.
        try:
            results = dispatch(op, types, args, kwargs or {})
            with mode:
                return mend(op, args, kwargs or {}, results)
        finally:
            mode.dispatch = mending

    mode.dispatch = mending
    try:
        yield
    finally:
        del mode.dispatch


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Ops on real tensors run as in eager, and nothing records them."""
    with (
        import_module("torch.utils._python_dispatch")._disable_current_modes(),
        _find("_C._DisablePythonDispatcher")(),
        _find("_C._DisableAutocast")(),
        _find("_C._DisableFuncTorch")(),
    ):
        yield


def which_are_updated() -> list[bool]:
    """Which arguments the last compiled graph updates. Those that overlap may count as one."""
    traced = _find("_guards.TracingContext").get().fw_metadata
    return [info.mutates_data for info in traced.input_info]


def updated_arguments(joint: Any) -> list[Any]:
    return _arguments_named_by(joint, "mutated_input")


def arguments_with_gradients(joint: Any) -> list[Any]:
    return _arguments_named_by(joint, "grad_of")


def _arguments_named_by(joint: Any, field: str) -> list[Any]:
    outputs = joint.graph.output_node().meta["desc"]
    named = {getattr(output, field) for output in outputs if hasattr(output, field)}
    return [node for node in joint.graph.find_nodes(op="placeholder") if node.meta["desc"] in named]


def is_backward(node: Any) -> bool:
    return "backward" in node.meta.get("partitioner_tag", "")


def is_checkpointed(node: Any) -> bool:
    return bool(import_module("torch._functorch.partitioners").must_recompute(node))


def checkpoint(node: Any) -> None:
    """Have the backward pass recompute the node, a random op from its generator's saved state."""
    node.meta["recompute"] = _find("utils.checkpoint.CheckpointPolicy").PREFER_RECOMPUTE


def may_choose_to_save(node: Any) -> bool:
    """Whether neither a checkpoint nor a budget of the user's says what becomes of the node."""
    has_budget = _find("_functorch.config").activation_memory_budget < 1
    # A region's own budget is a custom annotation.
    return not (has_budget or {"recompute", "memory_budget", "custom"} & node.meta.keys())


def forbid_recomputing(node: Any) -> None:
    node.meta["recompute"] = import_module("torch.utils.checkpoint").CheckpointPolicy.MUST_SAVE


def min_cut(joint: Any, *arguments: Any, **options: Any) -> Any:
    partitioners = import_module("torch._functorch.partitioners")
    return partitioners.min_cut_rematerialization_partition(joint, *arguments, **options)


def as_compiled(module: Any) -> Any:
    """The module as a function of a list of arguments, which frees each after its last use."""
    module.graph.set_codegen(_find("fx.graph._BoxedCodeGen")())
    module.recompile()
    return module.forward


def boxed(function: Callable[[list[Any]], Any]) -> Any:
    """Mark a function as one that takes its arguments in a list."""
    run = partial(function)
    vars(run)["_boxed_call"] = True
    return run


def cpu_library() -> ctypes.CDLL | None:
    """The library with PyTorch's stable C ABI, or None, as for conda-forge's build on Windows."""
    names = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
    path = Path(sys.modules["torch"].__path__[0], "lib", names.get(sys.platform, "libtorch_cpu.so"))
    return ctypes.CDLL(str(path)) if path.exists() else None
