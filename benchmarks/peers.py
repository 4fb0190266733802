"""One piece of work, set up to run at its best on each library, on one thread.

Contenders share their input and output arrays, so that all meet the same alignment and cache.
A formula takes a namespace of math functions and its arguments, and returns a tuple.
"""

import ctypes
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numexpr
import numpy as np
import onnxruntime
import torch
from onnx import ModelProto, NodeProto, TensorProto, helper

from benchmarks.inputs import Array

Formula = Callable[..., tuple[Any, ...]]
# One call, which writes to the shared outputs. One that can't returns a `Returned`.
Contender = Callable[[], object]

MKL_1_ULP, MKL_4_ULP = "MKL 1 ULP", "MKL 4 ULP"
# VML_HA and VML_LA, each with VML_ERRMODE_IGNORE.
MKL_MODES = {MKL_1_ULP: 0x102, MKL_4_ULP: 0x101}

_ACTIVATIONS = {name: getattr(torch.nn.functional, name) for name in ("gelu", "softplus")}
_SPECIAL = {name: getattr(torch.special, name) for name in ("ndtr", "log_ndtr", "ndtri")}
_TORCH = SimpleNamespace(**vars(torch), **_ACTIVATIONS, silu=torch.nn.functional.silu)
# torch.nn.functional.silu has no `out`, but the function that it calls has.
_TORCH_WITH_OUT = SimpleNamespace(**vars(torch), **_ACTIVATIONS, **_SPECIAL, silu=torch._C._nn.silu)

torch.set_num_threads(1)
numexpr.set_num_threads(1)
# Donating an output buffer is only an offer, which JAX may decline aloud.
warnings.filterwarnings("ignore", "Some donated buffers")


class Returned:
    """A contender that makes its own outputs. `arrays` finds them in what a call returns."""

    def __init__(self, run: Callable[[], Any], arrays: Callable[[Any], Any]) -> None:
        self.run = run
        self.arrays = arrays


def as_tensor(array: Array) -> Any:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@cache
def mkl() -> ctypes.CDLL:
    """The part of MKL that is inside PyTorch."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    if library.mkl_vml_serv_cpu_detect() == 0:
        raise SystemExit(
            "MKL is on its generic path, so PyTorch would be timed at a disadvantage. "
            "Call benchmarks.conditions.prepare() before anything imports torch."
        )
    return library


def mkl_ops(name: str, x: Array, y: Array) -> dict[str, Contender]:
    """MKL's own function at both accuracies, with no PyTorch around it, if PyTorch has it."""
    prefix = "vms" if x.dtype == np.float32 else "vmd"
    function = getattr(mkl(), prefix + ("Ln" if name == "log" else name.capitalize()), None)
    if function is None:
        return {}
    source, target = (array.ctypes.data_as(ctypes.c_void_p) for array in (x, y))
    return {
        label: partial(function, x.size, source, target, ctypes.c_longlong(mode))
        for label, mode in MKL_MODES.items()
    }


def torch_op(name: str, inputs: Sequence[Array], y: Array) -> Contender:
    return partial(getattr(_TORCH_WITH_OUT, name), *map(as_tensor, inputs), out=as_tensor(y))


def torch_compiled(
    formula: Formula, inputs: Sequence[Array], outputs: Sequence[Array]
) -> Contender:
    def into(targets: list[Any], *tensors: Any) -> None:
        for target, result in zip(targets, formula(_TORCH, *tensors), strict=True):
            target.copy_(result)

    # Or every formula would count against one limit on recompiling `into`.
    torch.compiler.reset()
    compiled = torch.compile(into, fullgraph=True, dynamic=False)
    return partial(compiled, list(map(as_tensor, outputs)), *map(as_tensor, inputs))


def jax_compiled(formula: Formula, inputs: Sequence[Array], like: Sequence[Array]) -> Returned:
    """Each call is given the last one's outputs to write over."""
    # It takes seconds to load, and a quick run has no use for it.
    import jax
    import jax.numpy as jnp
    from jax.scipy.special import erf, erfc

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_enable_x64", like[0].dtype == np.float64)
    activations = {name: getattr(jax.nn, name) for name in ("sigmoid", "silu", "softplus")}
    gelu = partial(jax.nn.gelu, approximate=False)
    math = SimpleNamespace(**vars(jnp), **activations, erf=erf, erfc=erfc, gelu=gelu)
    compiled = jax.jit(
        lambda _, *values: formula(math, *values), donate_argnums=0, keep_unused=True
    )
    arrays = [jnp.array(array) for array in inputs]
    latest = tuple(jnp.zeros_like(array) for array in like)

    def run() -> Any:
        nonlocal latest
        latest = compiled(latest, *arrays)
        latest[-1].block_until_ready()
        return latest

    return Returned(run, lambda results: [np.array(result) for result in results])


def numexpr_compiled(
    texts: Sequence[str], inputs: dict[str, Array], outputs: Sequence[Array]
) -> Contender:
    pairs = list(zip(texts, outputs, strict=True))
    return lambda: [numexpr.evaluate(text, inputs, out=y, casting="unsafe") for text, y in pairs]


def onnx_model(
    nodes: Sequence[NodeProto], inputs: dict[str, Array], constants: Sequence[TensorProto] = ()
) -> ModelProto:
    """Nodes from the inputs to "y". All of these have one dtype and shape."""
    first = next(iter(inputs.values()))
    element = helper.np_dtype_to_tensor_dtype(first.dtype)
    *starts, end = (
        helper.make_tensor_value_info(it, element, first.shape) for it in (*inputs, "y")
    )
    graph = helper.make_graph(nodes, "benchmark", starts, [end], initializer=constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


def onnx_runtime(model: ModelProto, inputs: dict[str, Array], y: Array) -> Contender:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y", "cpu", 0, y.dtype.type, y.shape, y.ctypes.data)
    return partial(session.run_with_iobinding, binding)
