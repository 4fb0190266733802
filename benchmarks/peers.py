"""One formula, set up to run at its best on each library, on one thread.

A formula takes a namespace of math functions and its arguments, and returns a tuple.
"""

import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.special
import ml_dtypes
import numexpr
import numpy as np
import onnxruntime
import scipy.special
import torch
from onnx import NodeProto, TensorProto, helper

import tilewise as tw

Array = Any
Formula = Callable[..., tuple[Any, ...]]

NUMPY = SimpleNamespace(**vars(np), erf=scipy.special.erf, erfc=scipy.special.erfc)
_JAX = SimpleNamespace(**vars(jnp), erf=jax.scipy.special.erf, erfc=jax.scipy.special.erfc)

tw.set_num_threads(1)
torch.set_num_threads(1)
numexpr.set_num_threads(1)
# Donating an output buffer is only an offer, which JAX may decline aloud.
warnings.filterwarnings("ignore", "Some donated buffers")


class Contender(NamedTuple):
    run: Callable[[], object]
    # The outputs of the last run, as NumPy arrays.
    results: Callable[[], Sequence[Array]]


def _tensor(array: Array) -> Any:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _into_new_arrays(like: Sequence[Array], bind: Callable[..., Callable[[], object]]) -> Contender:
    outputs = tuple(np.zeros_like(array) for array in like)
    return Contender(bind(*outputs), lambda: outputs)


def tilewise(
    formula: Formula, inputs: Sequence[Array], like: Sequence[Array], precision: str
) -> Contender:
    kernel = tw.kernel(lambda *values: formula(tw, *values), precision=precision)
    return _into_new_arrays(like, lambda *outputs: lambda: kernel(*inputs, out=outputs))


def numpy_op(name: str, x: Array) -> Contender:
    function = getattr(NUMPY, name)
    return _into_new_arrays([x], lambda y: lambda: function(x, out=y))


def torch_op(name: str, x: Array) -> Contender:
    def bind(y: Array) -> Callable[[], object]:
        function, source, target = getattr(torch, name), _tensor(x), _tensor(y)
        return lambda: function(source, out=target)

    return _into_new_arrays([x], bind)


def torch_compiled(formula: Formula, inputs: Sequence[Array], like: Sequence[Array]) -> Contender:
    def into(targets: list[Any], *tensors: Any) -> None:
        for target, result in zip(targets, formula(torch, *tensors), strict=True):
            target.copy_(result)

    def bind(*outputs: Array) -> Callable[[], object]:
        # A code object of its own, or every formula would count against one recompile limit.
        into.__code__ = into.__code__.replace(co_name=f"into_{id(outputs)}")
        compiled = torch.compile(into, fullgraph=True, dynamic=False)
        targets, tensors = list(map(_tensor, outputs)), list(map(_tensor, inputs))
        return lambda: compiled(targets, *tensors)

    return _into_new_arrays(like, bind)


def jax_compiled(formula: Formula, inputs: Sequence[Array], like: Sequence[Array]) -> Contender:
    """Each call is given the last one's outputs to write over."""
    compiled = jax.jit(
        lambda _, *values: formula(_JAX, *values), donate_argnums=0, keep_unused=True
    )
    arrays = [jnp.array(array) for array in inputs]
    latest = [tuple(jnp.zeros_like(array) for array in like)]

    def run() -> None:
        latest[0] = jax.block_until_ready(compiled(latest[0], *arrays))

    return Contender(run, lambda: [np.array(array) for array in latest[0]])


def numexpr_compiled(
    texts: Sequence[str], inputs: dict[str, Array], like: Sequence[Array]
) -> Contender:
    def bind(*outputs: Array) -> Callable[[], object]:
        pairs = list(zip(texts, outputs, strict=True))
        return lambda: [
            numexpr.evaluate(text, inputs, out=y, casting="unsafe") for text, y in pairs
        ]

    return _into_new_arrays(like, bind)


def onnx_runtime(
    nodes: Sequence[NodeProto], x: Array, constants: Sequence[TensorProto] = ()
) -> Contender:
    """Nodes from "x" to "y", which has the same dtype and shape."""
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    ends = [[helper.make_tensor_value_info(name, element, x.shape)] for name in "xy"]
    graph = helper.make_graph(nodes, "benchmark", *ends, initializer=constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def bind(y: Array) -> Callable[[], object]:
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y", "cpu", 0, y.dtype.type, y.shape, y.ctypes.data)
        return lambda: session.run_with_iobinding(binding)

    return _into_new_arrays([x], bind)
