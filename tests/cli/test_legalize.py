import json
import re

import numpy as np
import onnx
import pytest

from tests.helpers import cli, make_model, node, save_model, sin_case, unary_model
from tests.ort_judge import ops, run
from tilewise.npu.legalize import saving
from tools import judge_cases as cases

OLD_AX620E = ("--target", "ax620e", "--toolchain", "3.3")


def save_sample(folder, x):
    np.save(folder / "x.npy", x)
    return folder / "x.npy"


def test_the_sin_case_from_check_to_16_bits(tmp_path):
    model, data = sin_case(tmp_path)
    out, page = tmp_path / "out.onnx", tmp_path / "report.html"
    assert cli("check", model, *OLD_AX620E).status == 1
    result = cli("legalize", model, *OLD_AX620E, "--calibration", data, "-o", out, "--report", page)
    assert result.status == 1  # At 8 bits even a native Sin is ruined here.
    assert cli("check", out, *OLD_AX620E).status == 0
    for text in (result.stdout, page.read_text()):
        for fact in ("0.49", "MACs", "needs 16 bits", "SNR", "layer_configs", "fuses Conv"):
            assert fact in text
    assert page.read_text().count("<svg") == 1

    # The printed advice, pasted into a config, is honoured.
    advice = re.search(r'"layer_configs": \[\n.*?\n\]', result.stdout, re.DOTALL)[0]
    dataset = {"tensor_name": "x", "calibration_dataset": str(data), "calibration_format": "Numpy"}
    quant = {"input_configs": [dataset], **json.loads(f"{{{advice}}}")}
    config = tmp_path / "config.json"
    config.write_text(
        json.dumps({"input": str(model), "target_hardware": "AX620E", "quant": quant})
    )
    options = ("--toolchain", "3.3", "--tolerance", "0.05", "-o", out, "--json")
    wide = cli("legalize", "--config", config, *options).json
    assert wide["ok"] and not wide["layer_configs"]
    assert wide["rewrites"][0]["error_floor"] < 0.002


def test_a_sin_that_reaches_20000_stays_and_exits_1(tmp_path):
    model, out = save_model(unary_model("Sin"), tmp_path / "sin.onnx"), tmp_path / "out.onnx"
    data = save_sample(tmp_path, np.linspace(0, 20_000, 255))
    result = cli("legalize", model, *OLD_AX620E, "--calibration", data, "-o", out, "--json")
    assert (result.status, result.json["ok"], result.json["rewrites"]) == (1, False, [])
    (problem,) = result.json["problems"]
    assert (problem["node"], problem["op"], problem["status"]) == ("/Sin", "Sin", "broken")
    assert "no rewrite meets the tolerance" in problem["reason"]
    assert ops(onnx.load(out)) == ["Sin"]


def test_names_stay_text_and_the_page_needs_no_other_file(tmp_path):
    name = "<script>alert(1)</script>[bold]$x^$\x1b[2J"
    nodes = [node("Log", [name], "y", name=name), node("Det", "y", "d", name=f"{name}2")]
    model = make_model(nodes, {name: [16, 16]}, {"d": []})
    path, page = save_model(model, tmp_path / "m.onnx"), tmp_path / "report.html"
    data = save_sample(tmp_path, cases.sweep(0.01, 9, (16, 16)))
    options = ("--calibration", data, "-o", tmp_path / "out.onnx", "--report", page)
    result = cli("legalize", path, "--target", "ax650", *options)
    assert "[bold]$x^$" in result.stdout and "\x1b" not in result.stdout
    html = page.read_text()
    assert "&lt;script&gt;" in html and "<script" not in html and "\x1b" not in html
    assert not re.search(r'(src|href)="(?!#)', html)


@pytest.fixture
def external(tmp_path):
    """A network whose weights are in weights.bin, and the options to legalize it."""
    path = tmp_path / "model.onnx"
    network = cases.conv_network("log")
    onnx.save(network, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    data = save_sample(tmp_path, cases.noise_samples(1, seed=0)[0]["x"])
    return path, "--target", "rk3588", "--calibration", data


@pytest.mark.parametrize("too_large_for_one_file", [False, True])
def test_external_data_works_from_another_folder(
    tmp_path, monkeypatch, external, too_large_for_one_file
):
    if too_large_for_one_file:
        monkeypatch.setattr(saving, "_MAX_INLINE_BYTES", 0)
        monkeypatch.setattr(saving, "_MIN_EXTERNAL_BYTES", 64)
    out = tmp_path / "elsewhere" / "out.onnx"
    assert cli("legalize", *external, "-o", out).status == 0
    assert out.with_name("out.onnx.data").exists() == too_large_for_one_file
    x = np.load(external[-1])
    assert cases.snr(run(cases.conv_network("log"), x=x), run(onnx.load(out), x=x)) > 35


@pytest.mark.parametrize(
    "outputs",
    [
        ("-o", "model.onnx"),
        ("-o", "weights.bin"),
        ("-o", "x.npy"),
        ("-o", "old.onnx", "--report", "model.onnx"),
        ("-o", "old.onnx", "--report", "old.onnx"),
        ("-o", "old.onnx", "--report", "x.npy/report.html"),
        ("-o", "old.onnx", "--tolerance", "-1"),
    ],
)
def test_a_refusal_harms_no_file(tmp_path, monkeypatch, external, outputs):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.onnx").write_text("earlier result")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = cli("legalize", *external, *outputs, "--json")
    assert (result.status, result.json["ok"]) == (2, False)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_report_opens_with_the_verdict_and_ends_with_the_warnings(tmp_path):
    model, page = save_model(unary_model("Exp"), tmp_path / "exp.onnx"), tmp_path / "report.html"
    np.save(tmp_path / "wider.npy", np.linspace(-2, 4, 255))
    data = ("--calibration", save_sample(tmp_path, np.linspace(-2, 2, 255)))
    options = (model, "--target", "rk3588", *data, "-o", tmp_path / "out.onnx", "--max-loss", "5")
    options += ("--tolerance", "AUTO", "--validation", tmp_path / "wider.npy")
    result = cli("legalize", *options, "--report", page)
    lines = result.stdout.splitlines()
    assert result.status == 1
    assert lines[0].endswith("misses 1 metric.") and lines[-1].startswith("Warning: ")
    for text in (result.stdout, page.read_text()):
        facts = (
            "no problems left",
            "SNR once quantized",
            "memory read",
            "is ruined",
            "error floor",
        )
        assert sorted(facts, key=text.index) == list(facts)
    assert 'class="good"' not in page.read_text()

    record = cli("legalize", *options, "--keep", "/Exp", "--json").json
    assert not record["ok"] and "vendor" not in record and "ruined" in record["warnings"][0]
    assert set(record["quality"]["z"]) == {"original_db", "legalized_db"}
    assert record["cost"]["after"] == {"cpu_nodes": 1, "handovers": 0, "macs": 0, "bytes": 255}


def test_a_missing_compiler_is_named_and_the_model_still_written(tmp_path):
    model, out = save_model(unary_model("Exp"), tmp_path / "exp.onnx"), tmp_path / "out.onnx"
    data = ("--calibration", save_sample(tmp_path, np.linspace(-2, 2, 255)), "--max-loss", "inf")
    options = ("--target", "rk3588", *data, "-o", out, "--vendor", tmp_path / "python", "--json")
    result = cli("legalize", model, *options)
    assert result.status == 1 and result.json["vendor"]["builds"] is False
    assert "no such program" in result.json["problems"][0]["reason"]
    assert "Exp" not in ops(onnx.load(out))
