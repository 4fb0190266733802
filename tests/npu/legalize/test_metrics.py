"""Metrics decide whether a model is ok."""

import numpy as np
import onnxruntime
import pytest

import tilewise as tw
from tests import fake_rknn
from tests.npu.legalize.networks import network, normal, samples_of
from tests.ort_judge import quantized, run
from tilewise.onnx import legalize
from tools.judge_cases import snr

ARRAYS = {"far": 100.0, "k": [2], "flat": [-1], "rows": [-1, 8], "side": 640.0, "four": 4.0}
# At 8 bits this leaves steps of 0.4.
COARSE = "u = Add(x, far) h = Sub(u, far) "
SAMPLES = samples_of(1, 32, 8, count=4)


def report_on(body, outputs="float[] y", target="qnn-htp", **options):
    model = network(body, "float[N,32,8] x", outputs, **ARRAYS)
    return legalize(model, target=target, **{"calibration": SAMPLES, **options}), model


def on_chip(model, samples=SAMPLES):
    pair = model, quantized(model, samples)
    return [np.array([run(each, **sample) for sample in samples]) for each in pair]


@pytest.mark.parametrize(
    ("body", "output", "kinds"),
    [
        ("y = Tanh(x)", "float", ["snr"]),
        ("y = Sigmoid(x)", "float", ["threshold"]),
        ("h = Sub(x, four) y = Sigmoid(h)", "float", ["snr"]),
        ("s = Sigmoid(x) y = Mul(s, side)", "float", ["snr"]),
        ("s = Softmax<axis=1>(x) y = Transpose(s)", "float", ["top1"]),
        ("s = LogSoftmax(x) y = Reshape(s, rows)", "float", ["top1"]),
        ("s = Softmax(x) y = Reshape(s, flat)", "float", ["snr"]),
        ("y = ArgMin<axis=2>(x)", "int64", ["top1"]),
        ("y, i = TopK(x, k)", "float", ["top1"]),
        (
            "s = Softmax(x) g = Sigmoid(x) y = Concat<axis=2>(x, g, s)",
            "float",
            ["snr", "threshold", "top1"],
        ),
    ],
)
def test_the_graph_implies_a_metric(body, output, kinds):
    report, _ = report_on(body, f"{output}[] y", "rk3588")
    assert sorted(metric["kind"] for metric in report.metrics) == kinds
    assert all(metric["ok"] and metric["output"] == "y" for metric in report.metrics)
    assert all((metric["part"] is None) == (len(kinds) == 1) for metric in report.metrics)


def test_each_kind_is_what_onnxruntime_s_quantizer_gives():
    kinds = ["top1", "threshold:0.5", "cosine:0.9999", "snr:3"]
    report, model = report_on(COARSE + "y = Tanh(h)", metric=kinds)
    true, got = on_chip(model)
    cosines = (true * got).sum(-1) / np.linalg.norm(true, axis=-1) / np.linalg.norm(got, axis=-1)
    top1, threshold, cosine, decibels = report.metrics
    assert top1["value"] == pytest.approx(np.mean(true.argmax(-1) == got.argmax(-1)), abs=0.06)
    f1 = 2 * np.sum((true > 0.5) & (got > 0.5)) / (np.sum(true > 0.5) + np.sum(got > 0.5))
    assert (threshold["value"], cosine["value"]) == pytest.approx((f1, cosines.min()), abs=1e-3)
    assert decibels["value"] == report.quality["y"]["legalized_db"]
    assert [metric["ok"] for metric in report.metrics] == [
        False,
        True,
        False,
        True,
    ] and not report.ok


def test_a_model_that_keeps_its_answers_is_ok_however_noisy():
    """Near ties, here between two copies of one column, change places at no cost."""
    winners = np.random.default_rng(0).integers(0, 7, (4, 1, 32))
    x = (6 * np.eye(8)[winners] + normal(4, 1, 32, 8) / 2).astype(np.float32)
    x[..., 7] = x[..., 0] + 1e-3
    body = "f = Mul(far, four) u = Add(x, f) h = Sub(u, f) y = LogSoftmax(h)"
    report, model = report_on(body, calibration=(samples := [{"x": each} for each in x]))
    true, got = on_chip(model, samples)
    assert np.mean(true.argmax(-1) == got.argmax(-1)) < 0.95
    assert report.ok and not report.warnings and report.metrics[0]["value"] == 1


@pytest.mark.parametrize(
    "tail", ["y = Softmax(h)", "y, i = TopK(h, k)", "y = Sigmoid(h)", "y = Abs(h)"]
)
def test_a_ruined_model_is_not_ok(tail):
    report, _ = report_on("f = Mul(far, side) u = Add(x, f) h = Sub(u, f) " + tail)
    assert not report.ok and not report.problems and "is ruined" in report.warnings[0]


def test_a_metric_that_could_not_fail_gives_way():
    body = "h = Sub(x, four) s = Sigmoid(h) q = Mul(s, s) u = Add(q, far) y = Sub(u, far)"
    report, _ = report_on(body, metric="threshold")
    assert [metric["kind"] for metric in report.metrics] == ["snr"] and not report.ok


def test_a_function_sees_both_models_on_all_samples():
    def nearness(original, quantized):
        assert original["y"].shape == quantized["y"].shape == (4, 1, 32, 8) and "i" in original
        return -np.abs(original["y"] - quantized["y"]).max()

    body, outputs = COARSE + "y = Abs(h) i = ArgMax(x)", "float[] y, int64[] i"
    report, model = report_on(body, outputs, metric=(nearness, -0.1))
    value = -np.abs(np.subtract(*on_chip(model))).max()
    (metric,) = report.metrics
    expected = {"output": None, "part": None, "kind": "nearness", "least": -0.1, "ok": False}
    assert metric == {**expected, "value": pytest.approx(value, abs=1e-3)} and not report.ok
    assert report_on(body, outputs, metric=[(nearness, -0.1)], quantize="mixed")[0].ok


def test_a_vendor_s_picks_are_judged(tmp_path, monkeypatch):
    """This vendor's simulator gives the class before the right one."""
    python = fake_rknn.install(tmp_path, monkeypatch)
    with (tmp_path / "rknn" / "api.py").open("a") as file:
        file.write(
            "exact = RKNN.inference\n"
            "RKNN.inference = lambda *a, **k: [(y - 1) % 8 for y in exact(*a, **k)]\n"
        )
    report, _ = report_on("y = ArgMax<axis=2>(x)", "int64[] y", "rk3588", vendor=python)
    assert report.metrics[0]["value"] < 0.1 and not report.ok


def leaky_sum():
    """At 8 bits each step is under half a code of the state, which therefore never moves."""
    body = "a = Mul(h, keep) b = Mul(x, step) hn = Add(a, b) y = Tanh(hn)"
    return network(
        body, "float[N,4] x, float[N,4] h", "float[] y, float[N,4] hn", keep=0.999, step=0.002
    )


STREAM = [{"x": np.float32([[1, 0.1, -0.1, 0.05]])} for _ in range(200)]


def test_a_model_runs_on_its_own_state(tmp_path):
    model, h, states = leaky_sum(), np.zeros((1, 4), np.float32), []
    for index, sample in enumerate(STREAM):
        states.append({**sample, "h": h})
        np.save(tmp_path / f"{index}.npy", sample["x"])
        h = np.float32(0.999) * h + np.float32(0.002) * sample["x"]
    options = {"target": "qnn-htp", "metric": "snr:25"}
    assert legalize(model, calibration=states, **options).ok
    report = legalize(model, calibration=iter(states), state={"hn": "h"}, **options)
    assert not report.ok and "--state hn=h" in report.next_command

    on_chip, h, got = quantized(model, states), states[0]["h"], []
    on_chip.graph.output.reverse()
    session = onnxruntime.InferenceSession(on_chip.SerializeToString())
    for sample in STREAM:
        h, y = session.run(None, {**sample, "h": h})
        got.append(y)
    true = np.tanh([each["h"] for each in states[1:]])
    assert report.metrics[0]["value"] == pytest.approx(snr(true, np.array(got[:-1])), abs=1)
    # With no state in the files it starts as zeros, and 10.npy comes after 9.npy.
    from_files = legalize(model, calibration=tmp_path, state="hn=h", **options)
    assert from_files.metrics[0]["value"] == pytest.approx(report.metrics[0]["value"], abs=0.5)
    assert legalize(model, calibration=STREAM, state="hn=h", quantize="mixed", **options).ok


def test_the_vendor_s_simulator_carries_the_state_too(tmp_path, monkeypatch):
    """This one adds 0.0001 to each result, which adds up only if the state is fed back."""
    python = fake_rknn.install(tmp_path, monkeypatch)
    with (tmp_path / "rknn" / "api.py").open("a") as file:
        file.write(
            "exact = RKNN.inference\n"
            "RKNN.inference = lambda *a, **k: [y + 0.0001 for y in exact(*a, **k)]\n"
        )
    options = {"target": "rk3588", "calibration": STREAM[:40], "state": "hn=h", "vendor": python}
    drift = 1e-4 * np.arange(1, 41)[:, None] * np.ones(4)
    true = 0.002 * np.arange(1, 41)[:, None] * STREAM[0]["x"]
    report = legalize(leaky_sum(), **options)
    assert report.quality["hn"]["legalized_db"] == pytest.approx(snr(true, true + drift), abs=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "top5"}, "top1, threshold, cosine, snr"),
        ({"metric": ["z=snr"]}, "Choose from: y, hn"),
        ({"metric": "top1:95"}, "at most 1"),
        ({"metric": "snr:high"}, "decibels"),
        ({"metric": len}, "a pair of a function"),
        ({"state": "hn=c"}, "'c' is not an input.*y, hn.*x, h"),
        ({"state": "h=hn"}, "'h' is not an output"),
        ({"state": "hn"}, "OUTPUT=INPUT"),
        ({"state": ["hn=h", "y=h"]}, "twice"),
        ({"state": 3}, "output name"),
    ],
)
def test_bad_input_is_refused_before_any_data_is_read(options, message):
    with pytest.raises(tw.TilewiseError, match=message):
        legalize(leaky_sum(), target="rk3588", calibration="no such folder", **options)
