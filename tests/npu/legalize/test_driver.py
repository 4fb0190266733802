import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import tilewise as tw
from tests.frontends.onnx.graphs import parse
from tests.helpers import make_model, node, unary_model
from tilewise.onnx import legalize

X = np.linspace(-3, 3, 255, dtype=np.float32)[None]


def test_the_given_model_is_not_changed_and_the_result_is_repeatable():
    model = unary_model("Atan")
    before = model.SerializeToString()
    first, second = (legalize(model, target="rk3588", calibration=[{"x": X}]) for _ in range(2))
    assert model.SerializeToString() == before
    assert first.model == second.model
    assert first.rewrites[0]["nodes"] == first.rewrites[0].nodes == ["/Atan"]


def test_every_sample_of_a_generator_counts_and_none_is_kept():
    model = unary_model("Atan", (1, 50_000))

    def peak_and_range(count):
        samples = ({"x": np.full((1, 50_000), it, np.float32)} for it in np.linspace(0, 99, count))
        tracemalloc.start()
        try:
            report = legalize(model, target="rk3588", calibration=samples, max_loss=np.inf)
            return tracemalloc.get_traced_memory()[1], report.rewrites[0].input_range
        finally:
            tracemalloc.stop()

    (few, _), (many, seen) = peak_and_range(10), peak_and_range(100)
    assert seen == (0, 99)
    assert many < few + 2_000_000  # The 90 further samples hold 18 MB.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "empty"),
        ({"calibration": [{"x": X * np.nan}]}, "NaN"),
        ({"calibration": [{"x": X[:, :9]}]}, "shape"),
        ({"calibration": None}, "--calibration"),
        ({"calibration": [], "target": "ax650"}, "empty"),
        ({"tolerance": 0}, "tolerance"),
        ({"tolerance": float("nan")}, "tolerance"),
        ({"tolerance": "0.01"}, "tolerance"),
        ({"max_loss": -1}, "--max-loss"),
        ({"max_loss": "1"}, "--max-loss"),
        ({"margin": float("inf")}, "--margin"),
        ({"keep": ["/Sine"]}, "Did you mean /Sin"),
        ({"keep": 3}, "node names"),
        ({"validation": []}, "validation data is empty"),
        ({"validation": [{"x": X * np.nan}]}, "validation sample 0 holds NaN"),
        ({"vendor": "python", "target": "ax650"}, "Leave --vendor out"),
        ({"target": "rk3599"}, "rk3588"),
        ({"target": "cpu"}, "nothing to legalize"),
        ({"target": "rv1106", "quantize": "float16"}, "int8"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(tw.TilewiseError, match=message):
        legalize(unary_model("Sin"), **{"target": "rk3588", "calibration": [{"x": X}], **options})


def test_a_sample_that_the_model_cannot_run_is_named():
    nodes = [node("Gather", "table i", "g"), node("Sin", "g", "y")]
    model = make_model(nodes, {"i": ("int64", [1])}, {"y": [1]}, {"table": X[0]})
    with pytest.raises(ValueError, match="calibration sample 1"):
        legalize(model, target="rk3588", calibration=[{"i": [3]}, {"i": [999]}])


def test_a_model_that_onnxruntime_cannot_load_is_refused():
    nodes = [node("Sin", "x", "s"), node("Mystery", "s", "y", domain="vendor")]
    model = make_model(nodes, {"x": [1, 255]}, {"y": [1, 255]})
    model.opset_import.add(domain="vendor", version=1)
    with pytest.raises(tw.UnsupportedError, match="Mystery"):
        legalize(model, target="rk3588", calibration=[{"x": X}])


@pytest.mark.parametrize("shapes", [("N,255", "rows,columns"), ("?,255", "?,?")])
def test_outputs_keep_their_declared_shapes(shapes):
    model = parse("y = Cos(x)", inputs=f"float[{shapes[0]}] x", outputs=f"float[{shapes[1]}] y")
    result = legalize(model, target="ax620e", calibration=[{"x": X}]).model
    assert result.graph.input == model.graph.input
    assert result.graph.output == model.graph.output


def test_an_opset_that_cannot_be_lowered_needs_another_export():
    ends = {"inputs": "float[1,255] x", "outputs": "float[1,255] y"}
    model = parse("y = RMSNormalization(x, x)", opset=23, **ends)
    assert not legalize(model, target="rk3588", calibration=[{"x": X}]).problems
    model.graph.node[0].name = "norm"
    problem, _ = legalize(model, target="rk3588", calibration=[{"x": X}], keep=["norm"]).problems
    assert problem.op == "opset" and problem.fix.startswith("Export")


@pytest.mark.parametrize("option", [{"avoid": 5}, {"input_shape": [1, 255]}, {"config": {}}])
def test_an_option_of_the_wrong_type_is_named(option):
    with pytest.raises(tw.TilewiseError, match=next(iter(option))):
        legalize(unary_model("Sin"), target="rk3588", calibration=[{"x": X}], **option)


def test_the_quantize_option_wins_over_a_config(tmp_path):
    whole = {"start_tensor_names": ["DEFAULT"], "end_tensor_names": ["DEFAULT"], "data_type": "U16"}
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"quant": {"layer_configs": [whole]}}))
    options = {"target": "ax620e", "calibration": [{"x": X}], "config": config}
    for given, used in ((None, "uint16"), ("uint8", "uint8")):
        report = legalize(unary_model("Cos"), quantize=given, **options)
        assert report.quantize == report.rewrites[0].quantize == used


def test_other_images_keep_the_config_s_colour_order(tmp_path):
    Image.new("RGB", (2, 2), (200, 100, 50)).save(tmp_path / "one.png")
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"input_processors": [{"tensor_format": "BGR"}]}))
    model = unary_model("Neg", (1, 3, 2, 2))
    options = {"calibration": tmp_path / "one.png", "mean": [50, 0, 0], "avoid": ["Neg"]}
    (rewrite,) = legalize(model, config=config, **options).rewrites
    assert rewrite.input_range == (0, 200)


def test_exact_only_leaves_what_needs_a_fit():
    nodes = [node("Sin", "x", "s"), node("Softsign", "x", "y")]
    model = make_model(nodes, {"x": [1, 255]}, {"s": [1, 255], "y": [1, 255]})
    options = {"target": "rk3588", "quantize": "float16", "calibration": [{"x": X}]}
    report = legalize(model, exact_only=True, **options)
    assert [(rewrite.ops, rewrite.exact) for rewrite in report.rewrites] == [(["Softsign"], True)]
    assert [problem.op for problem in report.problems] == ["Sin"]
    assert "--exact-only" in report.problems[0].fix
