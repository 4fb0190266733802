"""What a deployed folder holds, how it runs, and what it may replace."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests import fake_rknn
from tests.c_programs import ARM, Call, run_calls
from tests.helpers import cli, save_model, sin_case
from tests.npu.deploy.cases import (
    deployed,
    devices,
    model_of,
    model_with_math_at_its_end,
    run_onnx,
    run_stages,
    samples_for,
    text_model,
)
from tests.npu.legalize.networks import network, normal
from tilewise.npu.deploy import driver
from tilewise.onnx import check, deploy

LAYER = "y = MatMul(x, w1)"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def command(tmp_path, monkeypatch):
    """It deploys a model of one layer, from files in the working folder, once it is given -o."""
    monkeypatch.chdir(tmp_path)
    save_model(model := model_of(LAYER), "model.onnx")
    np.save("x.npy", samples_for(model)[0]["x"])
    return "deploy", "model.onnx", "--target", "rk3588", "--calibration", "x.npy"


def test_the_sine_is_mended_and_its_config_asks_for_the_same_mix(tmp_path):
    model, data = sin_case(tmp_path)
    chip, out = ("--target", "ax620e", "--toolchain", "3.3"), tmp_path / "out"
    result = cli("deploy", model, *chip, "--calibration", data, "-o", out, "--json")
    assert result.status == 0 and result.json["quantize"] == "mixed"
    manifest = json.loads((out / "manifest.json").read_text())
    assert (manifest["format"], manifest["stages"]) == (1, result.json["stages"])
    (stage,) = manifest["stages"]
    config = json.loads((out / stage["config"]).read_text())
    (layers,) = config["quant"]["layer_configs"]
    assert (config["target_hardware"], layers["data_type"]) == ("AX620E", "U16")
    stored = onnx.load(out / stage["file"])
    assert set(layers["layer_names"]) == {node.name for node in stored.graph.node}
    assert check(config=out / stage["config"], toolchain="3.3").ok

    np.save(tmp_path / "x.npy", x := np.arange(255, dtype=np.float32)[None])
    assert cli("run", out, "--input", tmp_path / "x.npy", "-o", tmp_path / "z.npz").status == 0
    assert np.abs(np.load(tmp_path / "z.npz")["z"] - np.sin(x)).max() < 0.01


def test_each_npu_stage_has_what_it_reads_as_calibration_data_and_a_script_that_runs(
    tmp_path, monkeypatch
):
    model, out = text_model(), tmp_path / "a folder"
    stage = deployed(model, out).stages[1]
    listing = out / stage["calibration"]
    for line, sample in zip(listing.read_text().splitlines(), samples_for(model), strict=True):
        tensors = run_stages(out, sample)
        for file, name in zip(line.split(), stage["inputs"], strict=True):
            np.testing.assert_array_equal(np.load(listing.parent / file), tensors[name])

    before, python = contents(out), fake_rknn.install(tmp_path, monkeypatch)
    subprocess.run([python, out / stage["script"]], check=True, capture_output=True)
    assert contents(out) == {**before, listing.with_name("model.rknn"): b"MatMul Mul MatMul"}
    assert "built" not in deployed(model, out).stages[1]
    assert contents(out) == before


def test_the_vendor_builds_each_stage_and_what_it_leaves_to_the_cpu_gets_a_stage(
    tmp_path, monkeypatch
):
    model = model_of("[misfused] a = MatMul(x, w1) [cpu_bound] b = Tanh(a) y = MatMul(b, w2)")
    report = deployed(model, tmp_path / "out", vendor=fake_rknn.install(tmp_path, monkeypatch))
    assert report.ok and devices(report) == "npu cpu npu"
    assert report.vendor["builds"] and not report.vendor["cpu_layers"]
    assert [(tmp_path / "out" / stage["built"]).read_text() for stage in report.stages[::2]] == [
        "MatMul"
    ] * 2
    # The stand-in's simulator rounds nothing, so this figure is not Tilewise's own.
    assert report.metrics[0]["value"] > 100


def test_a_stage_that_the_vendor_refuses_is_not_ok(tmp_path, monkeypatch):
    python = fake_rknn.install(tmp_path, monkeypatch)
    report = deployed(model_of(f"[refuse] {LAYER}"), tmp_path / "out", vendor=python)
    assert not report.ok and "built" not in report.stages[0]
    assert not json.loads((tmp_path / "out/manifest.json").read_text())["ok"]


@pytest.mark.parametrize("toolchain", [ARM])
def test_a_c_stage_gives_the_bits_of_tilewise_run(toolchain, tmp_path):
    model, out = model_with_math_at_its_end(), tmp_path / "out"
    _, stage = deployed(model, out, exact_only=True).stages
    np.savez(tmp_path / "in.npz", **(sample := samples_for(model)[0]))
    assert cli("run", out, "--input", tmp_path / "in.npz", "-o", tmp_path / "y.npz").status == 0
    wanted, tensors = np.load(tmp_path / "y.npz")["y"], run_stages(out, sample)
    call = Call(Path(stage["object"]).stem, [tensors[name] for name in stage["inputs"]], [wanted])
    ((got,),) = run_calls(toolchain, (out / stage["header"]).parent, [call])
    assert got.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("target", ["rk3588", "qnn-htp", "ax650"])
def test_names_stay_text(target, tmp_path):
    odd = "../\"'\\\n*/ $(rm x) {0} é\u202e"
    model = model_with_math_at_its_end()
    for node in model.graph.node:
        node.name = odd + node.op_type
        for names in (node.input, node.output):
            names[:] = [odd + name if name in "xhy" else name for name in names]
    model.graph.input[0].name, model.graph.output[0].name = odd + "x", odd + "y"
    report = deployed(model, tmp_path / "out", target, exact_only=True, metric="snr:45")
    assert report.wide_tensors and report.stages[0]["inputs"] == [odd + "x"]
    for path, content in contents(tmp_path).items():
        assert all(part.replace("_", "").replace(".", "").isalnum() for part in path.parts[-3:-1])
        assert path.suffix not in (".py", ".h") or b"$(rm" not in content
        if path.suffix == ".json":
            assert json.dumps(odd + "x").encode() in content


def test_a_model_with_external_data_gives_a_folder_that_can_move(tmp_path):
    model, source = text_model(), tmp_path / "source"
    source.mkdir()
    wanted = run_onnx(model.SerializeToString(), sample := samples_for(model)[0])["y"]
    samples = samples_for(model)
    onnx.save(model, source / "m.onnx", save_as_external_data=True, size_threshold=100)
    deploy(source / "m.onnx", target="rk3588", calibration=iter(samples), directory=source / "out")
    (source / "out").rename(tmp_path / "moved")
    shutil.rmtree(source)
    np.testing.assert_allclose(run_stages(tmp_path / "moved", sample)["y"], wanted, atol=1e-5)


def test_a_folder_of_its_own_is_replaced_whole_and_may_hold_the_page(command):
    Path("out").mkdir()
    assert cli(*command, "-o", "out", "--report", "out/report.html").status == 0
    assert "stage0_npu" in Path("out/report.html").read_text("utf-8")
    assert cli(*command, "-o", "out", "--target", "ax650").status == 0
    assert sorted(path.name for path in contents(Path("out"))) == [
        *("config.json", "input0.tar", "manifest.json", "model.onnx")
    ]
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "out", "x.npy"]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("out/notes.txt", "did not write"),
        ("out/stage0_npu/calibration/mine.npy", "did not write"),
        ("out/stage0_npu/build.py", "has changed"),
        ("out/manifest.json", "did not write"),
    ],
)
def test_what_the_user_put_in_the_folder_is_never_lost(command, file, message, tmp_path):
    assert cli(*command, "-o", "out").status == 0
    Path(file).write_text('{"format": 1, "stages": []}')
    before, result = contents(tmp_path), cli(*command, "-o", "out")
    assert result.status == 2 and message in result.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "words",
    [
        "model.onnx --calibration x.npy -o .",
        "model.onnx --calibration x.npy -o x.npy",
        "model.onnx --calibration x.npy -o out/stage0_npu",
        "out/stage0_npu/model.onnx --calibration x.npy -o out",
        "model.onnx --calibration out/stage0_npu/dataset.txt -o out/../out",
        "model.onnx --calibration listing.txt -o out",
        "model.onnx --calibration x.npy --validation out/stage0_npu/calibration -o out",
        "model.onnx --calibration x.npy -o out --report out/manifest.json",
        "model.onnx --calibration x.npy -o other --report model.onnx",
    ],
)
def test_nothing_that_the_command_reads_is_replaced(command, words, tmp_path):
    assert cli(*command, "-o", "out").status == 0
    Path("listing.txt").write_text("out/stage0_npu/calibration/000000_0.npy")
    before, result = contents(tmp_path), cli("deploy", "--target", "rv1106", *words.split())
    assert result.status == 2 and "did not expect" not in result.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("step", ["write_manifest", "rename"])
def test_a_failure_leaves_the_old_folder(command, step, tmp_path, monkeypatch):
    assert cli(*command, "-o", "out").status == 0
    before, rename = contents(tmp_path), Path.rename

    def fail(*arguments):
        if step == "rename" and arguments[0].name != "new":
            return rename(*arguments)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path if step == "rename" else driver, step, fail)
    result = cli(*command, "-o", "out", "--target", "ax650")
    assert result.status == 2 and "No space" in result.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format=2), "Upgrade Tilewise"),
        (lambda manifest: manifest.pop("stages"), "damaged"),
        (lambda manifest: manifest["stages"][0].update(file="../model.onnx"), "outside"),
        (lambda manifest: manifest["stages"][0].update(file="gone.onnx"), "does not exist"),
    ],
)
def test_run_names_what_is_wrong_with_a_folder(command, change, message):
    assert cli(*command, "-o", "out").status == 0
    path, run = Path("out/manifest.json"), ("run", "out", "--input", "x.npy", "-o")
    assert "also an input" in cli(*run, "out/stage0_npu/build.py").stderr
    assert "Leave --quantize out" in cli(*run, "y.npz", "--quantize", "int8").stderr
    change(manifest := json.loads(path.read_text()))
    path.write_text(json.dumps(manifest))
    result = cli(*run, "y.npz")
    assert result.status == 2 and message in result.stderr


def test_a_folder_among_the_samples_is_not_taken_for_more_of_them(tmp_path):
    model, data = network("y = MatMul(x, w)", "float[1,8] x", w=normal(8, 8)), tmp_path / "data"
    data.mkdir()
    for index, x in enumerate(normal(3, 1, 8)):
        np.save(data / f"{index}.npy", x)
    for _ in range(2):
        deploy(model, target="rk3588", calibration=data, directory=data / "out")
        assert len((data / "out/stage0_npu/dataset.txt").read_text().splitlines()) == 3


def test_the_page_shows_the_nodes_of_a_cpu_stage(tmp_path):
    arrays = {"table": normal(9, 8), "w": normal(8, 8)}
    model = network("e = Gather(table, x) y = MatMul(e, w)", "int64[4] x", **arrays)
    np.save(data := tmp_path / "x.npy", np.arange(4))
    flags = ("--calibration", data, "-o", tmp_path / "out", "--report", tmp_path / "page.html")
    cli("deploy", save_model(model, tmp_path / "m.onnx"), "--target", "rk3588", *flags)
    assert "<td>Gather</td><td>CPU</td>" in (tmp_path / "page.html").read_text("utf-8")
