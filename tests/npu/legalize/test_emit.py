"""Rewrites for every kind of tensor."""

import numpy as np
import onnx
import pytest

from tests.helpers import unary_model
from tests.ort_judge import ops, run
from tilewise.onnx import legalize
from tools.judge_cases import sweep


def rewritten(declared, actual, target="rk3588", dtype="float32", opset=17, **options):
    model = unary_model("Atan", declared, dtype=dtype, opset=opset)
    ends = [np.full(actual, end, dtype) for end in (-6, 9)]
    samples = [{"x": x} for x in (*ends, sweep(-6, 9, actual).astype(dtype))]
    options.setdefault("avoid", ["Mul"])  # Only Convs care about the shape.
    options |= {"tolerance": 0.02, "max_loss": np.inf}
    report = legalize(model, target=target, calibration=samples, **options)
    assert report.ok and "Atan" not in ops(report.model)
    onnx.checker.check_model(report.model, full_check=True)
    assert list(report.model.graph.input) == list(model.graph.input)
    assert list(report.model.graph.output) == list(model.graph.output)
    return report


def assert_is_atan(model, shape, dtype="float32"):
    x = np.random.default_rng(0).uniform(-6, 9, shape).astype(dtype)
    y = run(model, x=x)
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    np.testing.assert_allclose(y, np.arctan(x.astype(float)), atol=0.02 * 2.9)


@pytest.mark.parametrize(
    "shape",
    [(), (50,), (3, 17), (2, 5, 7), (2, 3, 4, 5), (1, 67, 2, 2), (1, 512, 2, 1), (1, 2, 3, 4, 5)],
)
def test_fixed_shapes(shape):
    assert_is_atan(rewritten(shape, shape).model, shape)


@pytest.mark.parametrize(
    "declared",
    [
        ("N",),
        ("N", 6),
        ("N", "L"),
        ("N", "L", 6),
        ("N", "A", "B"),
        ("N", 3, "H", "W"),
        ("N", 96, "H", "W"),
        (1, 96, "L"),
        ("N", "C", "H", 2),
    ],
)
def test_dynamic_shapes_stay_dynamic(declared):
    def sized(size):
        return tuple(size if isinstance(each, str) else each for each in declared)

    assert_is_atan(rewritten(declared, sized(4)).model, sized(7))


@pytest.mark.parametrize(("target", "grouped"), [("rk3588", False), ("ax650", True)])
def test_ramps_on_many_channels_stay_small_and_are_never_grouped_for_rockchip(target, grouped):
    options = {"target": target, "avoid": ["Sigmoid", "Mul"]}
    narrow, wide = (rewritten(it, it, **options).model for it in ((1, 256, 2, 2), (1, 1024, 2, 2)))
    groups = [it.i for node in wide.graph.node for it in node.attribute if it.name == "group"]
    assert (max(groups) > 1, "Reshape" in ops(wide)) == (grouped, not grouped)
    assert wide.ByteSize() < 4.1 * narrow.ByteSize()


@pytest.mark.parametrize("quantize", ["int8", "float16"])
def test_a_float16_model_stays_float16(quantize):
    report = rewritten((1, 4, 8, 8), (1, 4, 8, 8), dtype="float16", quantize=quantize)
    assert_is_atan(report.model, (1, 4, 8, 8), "float16")


@pytest.mark.parametrize(("opset", "target"), [(7, "rk3588"), (9, "ax650"), (21, "rk3588")])
def test_old_and_new_opsets(opset, target):
    assert_is_atan(rewritten(("N", "A", "B"), (2, 3, 9), target, opset=opset).model, (1, 5, 4))


def test_the_reported_cost_is_the_model_s():
    shape = (1, 8, 4, 4)
    report = rewritten(shape, shape, avoid=["Sigmoid", "Mul"])
    (rewrite,) = report.rewrites
    assert ops(report.model) == ["Conv", "Clip", "Conv"]
    weights = [tensor.dims for tensor in report.model.graph.initializer if len(tensor.dims) == 4]
    assert rewrite.added_nodes == 3
    assert rewrite.macs == 16 * sum(outputs * inputs for outputs, inputs, *_ in weights)
    assert rewrite.memory_bytes == 16 * sum(outputs for outputs, *_ in weights)
