"""Mixed precision: what is widened, and what the vendors' tools are told."""

import json
import shlex

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType

from tests import fake_rknn
from tests.helpers import cli, save_model
from tests.npu.legalize.networks import network, normal, samples_of, snr_on
from tests.ort_judge import ops, quantized_for_qnn
from tilewise.onnx import check, legalize

SHAPE = (1, 8, 8, 8)
SAMPLES = samples_of(*SHAPE)
WEIGHTS = {f"w{n}": normal(8, 8, 1, 1, seed=n) / 3 for n in range(3)}
DETECTOR = (
    "f = Conv(x, w0) r = Relu(f) b = Conv(r, w1) c = Conv(r, w2) p = Sigmoid(b) "
    "boxes = Mul(p, side) scores = Sigmoid(c) j = Concat<axis=1>(boxes, scores) y = Flatten(j)"
)
# Only the nodes around the offset need 16 bits.
OFFSET = (
    "f = Conv(x, w0) a = Abs(f) u = Add(a, far) v = Abs(u) d = Sub(v, far) "
    "g = Conv(d, w1) y = Tanh(g)"
)


def model_of(body, opset=17):
    return network(body, f"float{list(SHAPE)} x", opset=opset, side=640.0, far=200.0, **WEIGHTS)


def mixed(body, target, opset=17, **options):
    options = {"calibration": SAMPLES, **options}
    return legalize(model_of(body, opset), target=target, quantize="mixed", **options)


@pytest.mark.parametrize(
    ("target", "dtype"), [("rk3588", "float16"), ("qnn-htp", "uint16"), ("ax650", "uint16")]
)
def test_a_detector_s_join_is_widened_and_no_conv(target, dtype):
    report = mixed(DETECTOR, target)
    assert report.ok and report.quantize == "mixed"
    assert report.wide_tensors == {"j": dtype, "y": dtype}
    assert report.quality["y"]["original_db"] < 1 and report.metrics[1]["value"] > 0.95


def test_a_node_is_not_widened_off_the_npu():
    """In int16 this chip's Concat falls to the CPU, so the model must be split before it."""
    report = mixed(DETECTOR, "rv1106")
    assert not report.ok and not report.problems and not report.wide_tensors
    assert (
        "deploy" in report.next_command
        and "--split-at boxes --split-at scores" in report.next_command
    )


def test_nothing_is_widened_that_need_not_be():
    assert not mixed("f = Conv(x, w0) y = Tanh(f)", "rk3588").wide_tensors
    assert set(mixed(OFFSET, "rv1106").wide_tensors) == {"u", "v", "d"}
    assert set(mixed(OFFSET, "rk3588", opset=8).wide_tensors) == {"u", "v", "d"}
    assert check(model_of(OFFSET), target="rk3588", quantize="mixed").ok


def test_a_stricter_metric_widens_more():
    loose, strict = (mixed(OFFSET, "qnn-htp", metric=f"snr:{least}") for least in (15, 38))
    assert loose.ok and strict.ok and set(loose.wide_tensors) < set(strict.wide_tensors)
    assert loose.cost["before"]["bytes"] < loose.cost["after"]["bytes"]


def test_the_printed_overrides_give_the_predicted_figure(tmp_path):
    model, data = save_model(model_of(OFFSET), tmp_path / "a model.onnx"), tmp_path / "data"
    data.mkdir()
    for index, sample in enumerate(SAMPLES):
        np.save(data / f"{index}.npy", sample["x"])
    out, page = tmp_path / "out.onnx", tmp_path / "report.html"
    ruined = cli(
        "legalize", model, "--target", "qnn-htp", "--calibration", data, "-o", out, "--report", page
    )
    command = shlex.split(ruined.stdout.splitlines()[1].removeprefix("Next: tilewise"))
    assert ruined.status == 1 and out.exists() and command[-2:] == ["--quantize", "mixed"]
    html = page.read_text()
    order = ("misses 1 metric", "--quantize mixed", "Where accuracy is lost", "Sub:d", "NPU, uint8")
    assert sorted(order, key=html.index) == list(order)

    mended = cli(*command)
    assert mended.status == 0 and "NPU, uint16" in page.read_text()
    printed = mended.stdout[mended.stdout.index("add_qtype_converts") :].partition("\n},")[0]
    settings = eval(f"dict({printed}}})", {"QuantType": QuantType})
    on_chip = quantized_for_qnn(onnx.load(out), SAMPLES, **settings)
    predicted = cli(*command, "--json").json["metrics"][0]["value"]
    assert snr_on(SAMPLES, model_of(OFFSET), on_chip) == pytest.approx(predicted, abs=1)


def test_a_rewrite_is_made_for_its_wide_type_and_pulsar2_reads_the_mix(tmp_path):
    model = network("y = Sin(x)", "float[1,255] x")
    samples = [
        {"x": np.linspace(0, 254, 255, dtype=np.float32)[None] - shift} for shift in (0, 0.4)
    ]
    options = {"target": "ax620e", "toolchain": "3.3", "calibration": samples}
    report = legalize(model, quantize="mixed", **options)
    assert report.ok and "Sin" not in ops(report.model) and report.rewrites[0].quantize == "uint16"
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"quant": {"layer_configs": report.layer_configs}}))
    assert legalize(report.model, config=config, **options).quality["y"]["legalized_db"] > 45


def test_rockchip_s_tool_gets_its_own_names_and_the_last_word(tmp_path, monkeypatch):
    """Its simulator here ruins the model until the last Conv is wide too."""
    python = fake_rknn.install(tmp_path, monkeypatch)
    report = mixed(OFFSET, "rk3588", vendor=python)
    assert report.vendor_settings == {
        "custom_quantize_layers": dict.fromkeys(["u_rs", "v_rs", "d_rs"], "float16")
    }
    with (tmp_path / "rknn" / "api.py").open("a") as file:
        file.write(
            "exact = RKNN.inference\n"
            "RKNN.inference = lambda self, *a, **k: "
            "[y * ('g_rs' in self.wide) for y in exact(self, *a, **k)]\n"
        )
    report = mixed(OFFSET, "rk3588", vendor=python)
    assert report.ok and {"u", "d", "g"} <= set(report.wide_tensors)
