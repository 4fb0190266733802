"""An If whose condition the inputs' shapes decide, in `check` and in `legalize`."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.frontends.onnx.graphs import parse
from tilewise import TilewiseError
from tilewise.onnx import check, legalize

CONSTANTS = (
    "int64 one = {1}, int64 two = {2}, int64[1] last = {2}, "
    "int64[3] row = {0, 0, 1}, int64[3] none = {0, 0, 0}"
)
# As PyTorch exports x.squeeze(2), and then a layer that takes a batch or a single item.
SQUEEZE = """
    shape = Shape(h) size = Gather(shape, two) is_one = Equal(size, one)
    s = If(is_one) <
        then_branch = a () => (float[] out) { out = Squeeze(h, last) },
        else_branch = b () => (float[] out) { out = Identity(h) }>
"""
BY_RANK = """
    sizes = Shape(s) rank = Size(sizes) is_flat = Equal(rank, two)
    r = If(is_flat) <
        then_branch = c () => (float[] out) { [flat] t = Atan(s) out = Transpose<perm=[1,0]>(t) },
        else_branch = d () => (float[] out) { [deep] t = Tan(s) out = Transpose<perm=[2,1,0]>(t) }>
    y = Relu(r)
"""
FRONTS = {
    "direct": "h = Relu(x)",
    # ONNX's own inference does not follow computed pads.
    "padded": "pads = Concat<axis=0>(none, row) p = Abs(pads) h = Pad(x, p)",
}


def model_of(body, shape="N,4,T"):
    return parse(body, inputs=f"float[{shape}] x", outputs="float[] y", constants=CONSTANTS)


def samples(*shape):
    data = np.random.default_rng(0).uniform(-1, 1, (3, *shape))
    return [{"x": x} for x in data.astype(np.float32)]


def run(model, sample):
    """As a user does, with every option at its default."""
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, sample)[0]


def ops(model):
    return {node.op_type for node in model.graph.node}


@pytest.mark.parametrize(
    ("front", "length", "live"),
    [("direct", 1, "flat"), ("direct", 5, "deep"), ("padded", 5, "deep")],
)
def test_dead_branches_go_until_none_is_left(front, length, live):
    model = model_of(FRONTS[front] + SQUEEZE + BY_RANK)
    options = {"target": "rk3588", "input_shape": {"x": (2, 4, length)}}
    assert [problem.node for problem in check(model, **options).problems] == [live]

    data = samples(2, 4, length)
    report = legalize(model, calibration=data, max_loss=np.inf, **options)
    assert report.ok and [rewrite.nodes for rewrite in report.rewrites] == [[live]]
    assert ops(report.model).isdisjoint({"If", "Shape", "Equal"})
    assert run(report.model, data[0]) == pytest.approx(run(model, data[0]), abs=0.03)


def test_a_shape_that_was_declared_for_a_dead_branch_is_put_right():
    model = model_of("h = Relu(x)" + SQUEEZE + "y = Relu(s)")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("s", 1, ["N", 4, "T"]))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, ["N", 4, "T"]))
    options = {"calibration": samples(2, 4, 1), "input_shape": {"x": (2, 4, 1)}}
    written = legalize(model, target="rk3588", **options).model
    onnx.checker.check_model(written, full_check=True)
    assert [size.dim_value for size in written.graph.output[0].type.tensor_type.shape.dim] == [2, 4]


def test_a_fixed_size_decides_though_the_batch_is_dynamic():
    model = model_of("h = Relu(x)" + SQUEEZE + BY_RANK, "N,4,1")
    report = legalize(model, target="rk3588", calibration=samples(2, 4, 1), max_loss=np.inf)
    assert "If" not in ops(report.model)
    sample = samples(7, 4, 1)[0]
    assert run(report.model, sample) == pytest.approx(run(model, sample), abs=0.03)


def test_a_dynamic_size_decides_nothing_whatever_an_old_annotation_says():
    model = model_of("h = Relu(x)" + SQUEEZE + "y = Relu(s)")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("h", 1, ["N", 4, 1]))
    assert "If" in ops(legalize(model, target="rk3588", calibration=samples(2, 4, 1)).model)


def test_branches_inside_branches_bring_their_weights_and_clash_with_no_name():
    body = f"""
        m = ReduceMax<keepdims=0>(x) z = Sub(m, m) varies = Less(m, z)
        u = If(varies) <
            then_branch = e () => (float[] k) {{ k = Neg(x) }},
            else_branch = f () => (float[] k) {{ h = Abs(x) {SQUEEZE} k = Add(x, h) }}>
        yes = Less(one, two)
        v, w = If(yes) <
            then_branch = g () => (float[] h, float[] h) <float k = {{3}}> {{
                h = If(yes) <
                    then_branch = i () => (float[] out) {{ out = Mul(u, k) }},
                    else_branch = j () => (float[] out) {{ out = Tan(u) }}>
            }},
            else_branch = l () => (float[] a, float[] b) {{ a = Tan(u) b = Tan(u) }}>
        y = Add(v, w)
    """
    data = samples(2, 4, 5)
    options = {"target": "rk3588", "input_shape": {"x": (2, 4, 5)}}
    written = legalize(model_of(body), calibration=data, **options).model
    assert onnx.printer.to_text(written).count("= If") == 1
    x = data[0]["x"]
    assert run(written, data[0]) == pytest.approx(6 * (x + abs(x)))


def test_in_a_loop_only_the_shapes_from_outside_decide():
    body = f"""
        h = Relu(x) yes = Less(one, two)
        y = Loop(two, yes, h) <body = g (int64 i, bool go, float[] p) => (bool on, float[] q) {{
            {SQUEEZE}
            on = Identity(go) own = Shape(p) length = Gather(own, two) short = Equal(length, one)
            n = If(short) <
                then_branch = c () => (float[] out) {{ out = Neg(p) }},
                else_branch = d () => (float[] out) {{ out = Unsqueeze(s, last) }}>
            q = Concat<axis=2>(p, n)
        }}>
    """
    model, data = model_of(body), samples(2, 4, 1)
    report = legalize(model, target="rk3588", calibration=data, input_shape={"x": (2, 4, 1)})
    assert onnx.printer.to_text(report.model).count("= If") == 1
    assert np.array_equal(run(report.model, data[0]), run(model, data[0]))


def test_a_shape_that_a_live_branch_can_t_take_is_blamed_on_the_flag():
    body = """
        m = ReduceMax<keepdims=0>(x) z = Sub(m, m) varies = Less(m, z)
        y = If(varies) <
            then_branch = a () => (float[] out) { out = Squeeze(x, last) },
            else_branch = b () => (float[] out) { out = Identity(x) }>
    """
    options = {"target": "rk3588", "input_shape": {"x": (2, 4, 5)}}
    with pytest.raises(TilewiseError, match=r"(?s)Squeeze.*--input-shape"):
        legalize(model_of(body), calibration=samples(2, 4, 5), **options)
