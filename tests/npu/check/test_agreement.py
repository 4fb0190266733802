"""What is expected of Rockchip and Qualcomm here is what their compilers did with such models."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.frontends.onnx.graphs import parse
from tests.helpers import cli, save_model
from tilewise.onnx import check

CONSTANTS = """float one = {1}, float two = {2}, float tiny = {0.00001}, int64 three = {3},
    int64[1] last = {-1}, int64[2] both = {2, 3}, int64[4] wide = {1, 8, 4, 4},
    int64[4] batch = {2, 8, 4, 4}, float[4] row = {1, 2, 3, 4}, float[4] twice = {1, 1, 2, 2},
    float[4, 4] matrix = {1,0,0,0, 0,1,0,0, 0,0,1,0, 0,0,0,1}"""
INPUTS = "float[1,8,4,4] x, float[1,8,1,1] column, int64[1,8,4,4] long"


def model_of(body, inputs=INPUTS, constants=CONSTANTS, opset=19):
    model = parse(body, inputs=inputs, outputs="float y", constants=constants)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.opset_import[0].version = opset
    return model


def problem_ops(body, target, **options):
    return [problem.op for problem in check(model_of(body), target=target, **options).problems]


MISH = "e = Exp(x) a = Add(one, e) s = Log(a) t = Tanh(s) y = Mul(t, x)"
SOFTMAX = "e = Exp(x) s = ReduceSum(e, last) y = Div(e, s)"
RMS = "p = Pow(x, two) m = ReduceMean(p, last) a = Add(m, tiny) r = Sqrt(a) y = Div(x, r)"


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        (MISH, []),
        ("e = Exp(x) a = Add(e, one) y = Log(a)", []),
        ("e = Exp(x) a = Add(e, two) y = Log(a)", ["Exp", "Log"]),
        (SOFTMAX, []),
        (SOFTMAX.replace("last", "both"), ["Exp", "Div"]),
        (SOFTMAX.replace("Sum", "Sum<keepdims=0>"), ["Exp", "Div"]),
        ("m = ReduceMax(x, last) d = Sub(x, m) " + SOFTMAX.replace("(x)", "(d)"), ["ReduceMax"]),
        (RMS, []),
        (RMS.replace("tiny", "x"), ["Sqrt", "Div"]),
        (RMS.replace("Mean", "Sum"), []),
        ("n = ReduceL2(x, last) c = Clip(n, tiny) e = Expand(c, wide) y = Div(x, e)", []),
        ("a = Max(x, tiny) y = Min(a, one)", []),
        ("y = Max(x, column)", []),
        ("e = Expand(column, wide) y = Mul(x, e)", []),
        ("e = Expand(x, batch) y = Tanh(e)", ["Expand"]),
        ("y = Cast<to=1>(long)", ["Cast"]),
        ("a = Add(long, three) y = Cast<to=1>(a)", ["Add", "Cast"]),
        ("s = Shape(x) a = Add(s, three) c = Cast<to=1>(a) y = Mul(x, c)", []),
        ("n = RandomNormalLike(x) s = Sin(n) y = Tan(s)", ["RandomNormalLike", "Tan", "Sin"]),
    ],
)
def test_on_rockchip(body, ops):
    assert problem_ops(body, "rk3588") == ops


POOL = "y = AveragePool<kernel_shape=[3,3], %s>(x)"
RESIZE = 'y = Resize<mode="%s", coordinate_transformation_mode="%s">(x, , twice)'
TURN = "y = Transpose<perm=[0,3,2,1]>(x)"
SMALL, SIX_AXES = "1,8,4,4", "1,2,3,2,3,4"


@pytest.mark.parametrize(
    ("target", "body", "shape", "status"),
    [
        ("rk3588", POOL % "pads=[1,1,1,1]", SMALL, "cpu"),
        ("rv1106", POOL % 'auto_pad="SAME_LOWER"', SMALL, "cpu"),
        ("rk3588", POOL % "pads=[1,1,1,1], count_include_pad=1", SMALL, "npu"),
        ("rk3588", POOL % "count_include_pad=0", SMALL, "npu"),
        ("rk3588", POOL % "strides=[2,2], ceil_mode=1", SMALL, "cpu"),
        ("rk3588", POOL % "strides=[2,2], ceil_mode=1", "1,8,5,5", "npu"),
        ("rv1106", POOL % "strides=[2,2], ceil_mode=1", SMALL, "npu"),
        ("rv1106", "y = Add(x, x)", SIX_AXES, "broken"),
        ("qnn-htp", POOL % "pads=[1,1,1,1]", SMALL, "npu"),
        ("rv1106", RESIZE % ("linear", "align_corners"), SMALL, "cpu"),
        ("rv1106", RESIZE % ("linear", "half_pixel"), SMALL, "npu"),
        ("rv1106", RESIZE % ("nearest", "align_corners"), SMALL, "npu"),
        ("qnn-htp", RESIZE % ("linear", "align_corners"), SMALL, "npu"),
        ("qnn-htp", "y = Add(x, x)", SIX_AXES, "unsupported"),
        ("qnn-htp", "y = Softmax(x)", SIX_AXES, "unsupported"),
        ("qnn-htp", "y = Flatten(x)", SIX_AXES, "unsupported"),
        ("qnn-htp", "y = Transpose(x)", SIX_AXES, "unsupported"),
        ("qnn-htp", "y = Add(x, x)", "2,3,2,3,4", "npu"),
        ("rk3588", "y = Add(x, x)", SIX_AXES, "npu"),
        ("rv1106", TURN, "1,8,256,320", "cpu"),
        ("rv1106", TURN, "1,8,90,90", "unknown"),
        ("rv1106", TURN, "1,8,H,W", "npu"),
        ("rv1106", TURN, SMALL, "npu"),
        ("rv1106", "y = Transpose<perm=[0,1,3,2]>(x)", "1,8,256,320", "npu"),
        ("rk3588", "y = STFT(x, three, row)", "1,64,1", "unsupported"),
        ("rk3588", "y = DFT(x)", "1,64,1", "unsupported"),
    ],
)
def test_attributes_ranks_and_sizes(target, body, shape, status):
    report = check(model_of(body, f"float[{shape}] x"), target=target)
    found = [problem.status for problem in (*report.problems, *report.unknown)]
    assert found == ([] if status == "npu" else [status])


@pytest.mark.parametrize(
    ("windows", "order", "runs"),
    [
        ("1,8,2,2,2,2", "0,1,3,2,4,5", True),
        ("2,4,2,2,2,2", "0,1,3,2,4,5", False),
        ("1,8,2,2,2,2", "5,4,3,2,1,0", False),
    ],
)
def test_qualcomm_drops_the_batch_from_a_window_partition(windows, order, runs):
    body = f"w = Reshape(x, windows) t = Transpose<perm=[{order}]>(w) y = Reshape(t, wide)"
    model = model_of(body, constants=f"{CONSTANTS}, int64[6] windows = {{{windows}}}")
    assert len(check(model, target="qnn-htp").problems) == (0 if runs else 3)


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
@pytest.mark.parametrize("layout", ["", ", layout=0", ", layout=1"])
def test_rockchip_reads_no_layout(op, gates, layout):
    weights = f"float[1,{gates},1] w = {{{','.join('1' * gates)}}}"
    model = model_of(f"y = {op}<hidden_size=1{layout}>(x, w, w)", "float[1,1,1] x", weights)
    statuses = [problem.status for problem in check(model, target="rk3588").problems]
    assert statuses == ["unsupported"] * bool(layout)


def test_in_int16_qualcomm_takes_only_a_clip_that_its_quantizer_removes():
    clipped = "t = Tanh(x) c = Clip(t, tiny, one) y = Add(c, %s)"
    assert problem_ops(clipped % "x", "qnn-htp", quantize="int16") == []
    assert problem_ops(clipped % "t", "qnn-htp", quantize="int16") == ["Clip"]


def test_an_avoided_op_is_not_won_back_by_fusion():
    assert problem_ops(SOFTMAX, "rk3588", avoid=["Softmax"]) == ["Exp", "Div"]


def test_a_norms_scale_is_a_weight_only_beside_real_weights():
    norm = "y = LayerNormalization(h, row)"
    assert problem_ops(f"h = Relu(x) {norm}", "qnn-htp") == []
    assert problem_ops(f"h = MatMul(x, matrix) {norm}", "qnn-htp") == ["LayerNormalization"]
    assert problem_ops(f"h = MatMul(x, matrix) {norm}", "qnn-htp", quantize="int8") == []


def test_an_op_that_is_newer_than_the_toolchain():
    report = check(model_of("y = Swish(x)", opset=24), target="rk3588")
    assert [problem.op for problem in report.problems] == ["opset", "Swish"]


DYNAMIC = """a = Sin(x) b = Tan(a) c = Acos(b) d = Acos(c) kept = Relu(a) [find] n = NonZero(d)
    s = Shape(n) z = ConstantOfShape(s) m = ReduceSum(z) y = Mul(kept, m)"""


@pytest.mark.parametrize("target", ["rk3588", "ax650", "qnn-htp"])
def test_a_shape_that_depends_on_data_comes_first_with_where_to_split(target, tmp_path):
    model = model_of(DYNAMIC, opset=20)
    first, *others = check(model, target=target).problems
    assert (first.node, first.op) == ("find", "NonZero")
    assert first.fix.startswith("Split the model at 'd', 'kept', ")
    assert not any("depends on the data" in problem.reason for problem in others)
    result = cli("check", save_model(model, tmp_path / "m.onnx"), "--target", target)
    assert result.stdout.startswith("find (NonZero): the shape of its result depends on the data")


def test_a_tensor_with_no_data_is_not_zeros():
    model = model_of("y = Pow(x, two)")
    assert check(model, target="rk3588").ok
    for tensor in model.graph.initializer:
        tensor.ClearField("float_data")
    assert check(model, target="rk3588").ok  # An exponent of 0 would go to the CPU.


WINDOW = "kernel_shape=[2,2], strides=[2,2]"
NEAREST = 'y = Resize<mode="nearest"%s>(x, , %s)'


@pytest.mark.parametrize(
    ("body", "plain", "runs"),
    [
        ('y = Conv<auto_pad="VALID">(x, x)', "y = Conv(x, x)", True),
        ('y = Conv<auto_pad="SAME_UPPER">(x, column)', "y = Conv(x, column)", True),
        ('y = Conv<auto_pad="SAME_UPPER">(x, x)', "y = Conv(x, x)", False),
        (f'y = MaxPool<{WINDOW}, auto_pad="SAME_UPPER">(x)', f"y = MaxPool<{WINDOW}>(x)", True),
        (f"y = MaxPool<{WINDOW}, storage_order=1>(x)", f"y = MaxPool<{WINDOW}>(x)", True),
        (f"y = MaxPool<{WINDOW}, dilations=[2,2]>(x)", f"y = MaxPool<{WINDOW}>(x)", False),
        ('y = Pad<mode="edge">(x, none)', "y = Pad(x, none)", True),
        ("y = Pad(x, some, , all)", "y = Pad(x, some)", True),
        ('y = Pad<mode="edge">(x, some)', "y = Pad(x, some)", False),
        ("y = ReduceMean<noop_with_empty_axes=1>(x, last)", "y = ReduceMean(x, last)", True),
        ("y = ReduceMean<noop_with_empty_axes=1>(x)", "y = ReduceMean(x)", False),
        (NEAREST % ("", "twice"), NEAREST % (', nearest_mode="round_prefer_ceil"', "twice"), True),
        (NEAREST % ("", "half"), NEAREST % (', nearest_mode="round_prefer_ceil"', "half"), False),
    ],
)
def test_on_axera_what_changes_nothing_breaks_no_limit(body, plain, runs):
    constants = f"""{CONSTANTS}, int64[8] none = {{0,0,0,0,0,0,0,0}}, int64[4] all = {{0,1,2,-1}},
        int64[8] some = {{0,0,1,0,0,0,0,1}}, float[4] half = {{1,1,0.5,0.5}}"""
    inputs = "float[1,8,4,4] x, float[1,8,1,1] column"
    models = [model_of(text, inputs, constants) for text in (body, plain)]
    assert [check(model, target="ax650").ok for model in models] == [runs, True]
    x = np.random.default_rng(0).normal(size=(1, 8, 4, 4)).astype(np.float32)
    feeds = {"x": x, "column": x[..., :1, :1]}
    results = [ReferenceEvaluator(model).run(None, feeds)[0] for model in models]
    assert np.array_equal(*results) == runs


def test_pytorchs_nearest_resize_builds_on_axera():
    attributes = ', nearest_mode="floor", coordinate_transformation_mode="asymmetric"'
    assert problem_ops(NEAREST % (attributes, "twice"), "ax620e") == []
