"""An output that joins tensors of different ranges is judged by its worst part."""

import re

import numpy as np
import onnx
import pytest

from tests import fake_rknn
from tests.frontends.onnx.graphs import parse
from tests.ort_judge import quantized, run
from tilewise.onnx import legalize
from tools.judge_cases import snr

CONSTANTS = """
    float side = {640}, float eight = {8}, float zero = {0}, float half = {0.5},
    int64[3] cube = {0, -1, 4}, int64[2] flat = {0, -1}, int64[1] axis = {1}, int64[1] start = {0},
    int64[1] four = {4}, int64[1] end = {99}, int64[3] picks = {7, 0, 5},
    int64[6] pads = {0, 1, 0, 0, 1, 0}, bool[4, 1] mask = {1, 0, 0, 1},
    float[8, 1] gains = {640, 640, 640, 640, 1, 1, 1, 1}
"""
HEAD = "p = Sigmoid(b) boxes = Mul(p, side) scores = Sigmoid(c) "
JOIN = "j = Concat<axis=1>(boxes, scores) "
TAILS = {
    "plain": "y = Concat<axis=1>(boxes, scores)",
    "last axis": "y = Concat<axis=-1>(scores, boxes)",
    "batch axis": "y = Concat<axis=0>(boxes, scores)",
    "moved": JOIN + "t = Transpose<perm=[0,2,1]>(j) r = Reshape(t, cube) y = Flatten(r)",
    "computed shape": JOIN + "s = Shape(j) f = Reshape(j, flat) y = Reshape(f, s)",
    "nested": JOIN + "t = Reshape(j, cube) u = Reshape(boxes, cube) y = Concat<axis=1>(u, t, t)",
    "picked": JOIN + "g = Gather<axis=1>(j, picks) y = Pad(g, pads)",
    "split": JOIN + "l, r = Split<axis=1>(j) y = Concat<axis=2>(r, l)",
    "sorted": JOIN
    + "v, i = TopK(c, four) k = Concat<axis=1>(i, i) y = GatherElements<axis=2>(j, k)",
    "masked": "y = Where(mask, boxes, scores)",
    "scaled after": "j = Concat<axis=1>(p, scores) y = Mul(j, gains)",
    "stored": "s = Shape(scores) i = Gather(s, start) k = Concat<axis=0>(i, four, axis) "
    "n = Expand(axis, k) u = ReduceMax<axes=[2]>(scores) y = ScatterElements<axis=2>(boxes, n, u)",
}


def model_of(body, opset=17):
    inputs = "float[N,4,64] b, float[N,4,64] c"
    return parse(body, inputs=inputs, outputs="float[] y", constants=CONSTANTS, opset=opset)


def samples(batches=(1, 1, 1), seed=0):
    random = np.random.default_rng(seed)
    return [
        {name: random.normal(size=(batch, 4, 64)).astype(np.float32) for name in "bc"}
        for batch in batches
    ]


def report_on(model, target="rk3588", **options):
    return legalize(model, target=target, **{"calibration": samples(), **options})


@pytest.mark.parametrize("tail", TAILS)
def test_scores_that_all_round_to_zero_are_ruined_and_named(tail):
    report = report_on(model_of(HEAD + TAILS[tail]), validation=samples((1, 3, 2)))
    assert report.quality["y"] == pytest.approx({"original_db": 0, "legalized_db": 0})
    (warning,) = report.warnings
    assert re.match(r"'y' \(its part '(scores|u)'\) is ruined", warning)
    assert "extract_model" in warning


@pytest.mark.parametrize("opset", [7, 11, 21])
def test_in_any_opset(opset):
    report = report_on(model_of(HEAD + TAILS["plain"], opset), target="qnn-htp")
    assert report.quality["y"]["legalized_db"] == pytest.approx(0)


def test_the_figure_is_that_of_onnxruntime_s_quantizer_on_the_worst_part():
    model = model_of(HEAD.replace("side", "eight") + TAILS["plain"])
    calibration, (unseen,) = samples(), samples([4], seed=1)
    report = report_on(model, "qnn-htp", validation=[unseen])
    true, got = run(model, **unseen), run(quantized(model, calibration), **unseen)
    assert snr(true, got) > snr(true[:, 4:], got[:, 4:]) + 10
    expected = snr(true[:, 4:], got[:, 4:])
    assert report.quality["y"]["legalized_db"] == pytest.approx(expected, abs=0.3)
    assert not report.warnings and "worst part counts" in " ".join(report.notes)


def test_each_way_out_gives_what_it_promises():
    model, data = model_of(HEAD + TAILS["moved"]), {"validation": samples(seed=1)}
    (warning,) = report_on(model, **data).warnings
    ends, promise = re.search(r"End the model at (.*?), with.*? gives (\S+) dB", warning).groups()
    extractor = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(model))
    front = report_on(extractor.extract_model(["b", "c"], re.findall("'(.*?)'", ends)), **data)
    assert front.ok and not front.warnings
    assert front.quality["scores"]["legalized_db"] == pytest.approx(float(promise), abs=0.1)

    types = re.findall(r"--quantize (\w+) gives (\S+) dB", warning)
    assert "float16" in dict(types)
    for dtype, promise in types:
        quality = report_on(model, quantize=dtype, **data).quality["y"]
        assert quality["legalized_db"] == pytest.approx(float(promise), abs=0.1)


@pytest.mark.parametrize(
    "body",
    [
        "y = Concat<axis=1>(p, scores)",
        "z = Mul(c, zero) y = Concat<axis=1>(boxes, z)",
        "z = Mul(c, zero) h = Add(z, half) y = Concat<axis=1>(boxes, h)",
        "s = Shape(c) h = Expand(half, s) y = Concat<axis=1>(boxes, h)",
        JOIN + "y = Slice(j, start, four, axis)",
        "m = Less(b, zero) l = Div(b, side) y = Where(m, l, b)",
    ],
    ids=["like range", "zeros", "never varies", "constant", "sliced away", "one function"],
)
def test_no_false_alarm(body):
    report = report_on(model_of(HEAD + body))
    assert not report.warnings and report.quality["y"]["legalized_db"] > 35


def test_a_part_that_is_only_small_on_these_samples_is_no_part():
    quiet = [{**sample, "c": sample["c"] / 1000} for sample in samples()]
    report = report_on(model_of("y = Concat<axis=1>(b, c)"), validation=quiet)
    assert not report.warnings and report.quality["y"]["legalized_db"] > 35


@pytest.mark.parametrize(
    "tail",
    [JOIN + "y = Slice(j, four, end, axis)", "s = Shape(c) k = Expand(side, s) "
     "y = Concat<axis=1>(k, scores)"],
    ids=["sliced", "beside a constant"],
)  # fmt: skip
def test_scores_by_themselves_keep_the_damage(tail):
    report = report_on(model_of(HEAD + tail))
    assert report.quality["y"]["legalized_db"] == pytest.approx(0)
    assert "End the model at" in report.warnings[0]


def test_a_ruined_part_does_not_leave_the_others_unguarded():
    body = HEAD.replace("Sigmoid(b)", "Sin(b)") + TAILS["plain"]
    options = {"tolerance": "auto", "validation": samples()}
    costs = [
        report_on(model_of(body), max_loss=loss, **options).cost["after"]["bytes"]
        for loss in (0.5, np.inf)
    ]
    assert costs[0] > costs[1]


def test_a_model_that_came_quantized():
    model = quantized(model_of(HEAD + TAILS["moved"]), samples())
    report = report_on(model, "qnn-htp")
    assert report.quality["y"]["legalized_db"] == pytest.approx(0)
    assert "its part 'scores" in report.warnings[0]


def test_the_vendor_s_figure_is_of_the_worst_part_too(tmp_path, monkeypatch):
    """This vendor's simulator rounds its outputs to whole numbers, and nothing else."""
    python = fake_rknn.install(tmp_path, monkeypatch)
    with (tmp_path / "rknn" / "api.py").open("a") as file:
        file.write(
            "exact = RKNN.inference\n"
            "RKNN.inference = lambda *a, **k: [y.round()[None] for y in exact(*a, **k)]\n"
        )
    model, (unseen,) = model_of(HEAD + TAILS["plain"]), samples([1], seed=1)
    report = report_on(model, validation=[unseen], vendor=python)
    scores = run(model, **unseen)[:, 4:]
    assert report.quality["y"]["legalized_db"] == pytest.approx(
        snr(scores, scores.round()), abs=0.01
    )
    assert report.ok  # Rounding keeps each score on its side of 0.5.
