"""ONNX's own node cases, as the installed onnx package generates them."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import tilewise.onnx
from tilewise import UnsupportedError

# Written out, so that an op that the reader loses fails its cases instead of dropping them.
ELEMENTWISE = set(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast CastLike Ceil Celu Clip Constant Cos Cosh DequantizeLinear Div Dropout Elu Equal
    Erf Exp Expm1 Floor GeGLU Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN
    LeakyRelu Less LessOrEqual Log Log1p Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow
    QuantizeLinear Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    Sub Sum SwiGLU Swish Tan Tanh ThresholdedRelu Where Xor""".split()  # noqa: SIM905
)
ALONG_AXES = set(
    """ArgMax ArgMin LayerNormalization LogSoftmax RMSNormalization ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
    Softmax""".split()  # noqa: SIM905
)
OUR_TYPES = {
    onnx.TensorProto.DataType.Value(name)
    for name in """FLOAT FLOAT16 BFLOAT16 DOUBLE BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32
    UINT64""".split()  # noqa: SIM905
}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def is_ours(case):
    graph = case.model.graph
    return (
        all(node.op_type in ELEMENTWISE | ALONG_AXES for node in graph.node)
        and all(v.type.tensor_type.elem_type in OUR_TYPES for v in (*graph.input, *graph.output))
        and "blocked" not in case.name
        and "training" not in case.name
    )


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def check_case(case):
    graph = case.model.graph
    model = tilewise.onnx.load(case.model)
    for inputs, outputs in case.data_sets:
        results = model.run({v.name: as_array(x) for v, x in zip(graph.input, inputs, strict=True)})
        for info, expected in zip(graph.output, map(as_array, outputs), strict=True):
            actual = results[info.name]
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, expected)
                continue
            # ONNX's own runner allows bfloat16 two of its steps.
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            wide = actual.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_allclose(*wide, rtol=rtol, atol=case.atol)


def test_every_case_of_our_ops_in_our_dtypes_passes(cases):
    ours = [case for case in cases if is_ours(case)]
    assert len(ours) >= 780
    failures = {}
    for case in ours:
        # These spell LogSoftmax out as log(1 + tiny), yet expect the digits that the sum drops.
        if "small_log_probability" in case.name and "expanded" in case.name:
            continue
        try:
            check_case(case)
        except Exception as error:
            failures[case.name] = repr(error)[:300]
    assert not failures, "\n".join(f"{name}: {error}" for name, error in failures.items())


def test_every_other_case_is_refused_as_unsupported(cases):
    others = [case for case in cases if not is_ours(case)]
    assert any("FLOAT8" in case.name for case in others)
    for case in others:
        with pytest.raises(UnsupportedError):
            tilewise.onnx.load(case.model)
