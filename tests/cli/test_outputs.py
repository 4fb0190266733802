"""No output replaces what a command reads, and a failure to write is bad input."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewise as tw
from tests.helpers import cli, make_model, node, save_model, unary_model

RUN = "run m.onnx --input x.npy --target chip.toml --calibration cal -o"
PLAN = "plan m.onnx --target tiles.toml --report"
LEGALIZE = "legalize --config c.json --target chip.toml"
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links, pipes or devices")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = make_model([node("Mul", "x w", "y")], {"x": [8]}, {"y": [8]}, {"w": np.ones(8, "f")})
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    Path("cal").mkdir()
    for name in ("x.npy", "listed.npy", "cal/0.npy"):
        np.save(name, np.arange(8))
    np.savez("cal/1.npz", x=np.arange(8))
    Path("list.txt").write_text("listed.npy")
    Path("base.toml").write_text('format = 1\nlike = "ax650"')
    Path("chip.toml").write_text('format = 1\nlike = "base.toml"')
    Path("tiles.toml").write_text('format = 1\nlike = "ascend-a2"')
    quant = {"input_configs": [{"calibration_dataset": "cal", "calibration_size": 1}]}
    Path("c.json").write_text(json.dumps({"input": "m.onnx", "quant": quant}))


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_refused(words, cause):
    before = contents()
    result = cli(*words)
    assert result.status == 2
    assert cause in result.stderr
    assert contents() == before


@pytest.mark.parametrize(
    ("command", "inputs"),
    [
        (RUN, "m.onnx m.data x.npy chip.toml base.toml cal/0.npy cal/1.npz"),
        (PLAN, "m.onnx m.data tiles.toml"),
        (f"{LEGALIZE} -o", "m.onnx m.data c.json base.toml cal/1.npz"),
        (f"{LEGALIZE} --calibration list.txt -o new.onnx --report", "list.txt listed.npy m.data"),
    ],
)
def test_an_input_is_no_output(command, inputs):
    for name in inputs.split():
        for spelling in (name, f"absent/../{name}", Path(name).absolute()):
            assert_refused([*command.split(), spelling], "is also an input")


@pytest.mark.parametrize("command", [RUN, PLAN, f"{LEGALIZE} -o"])
def test_a_name_that_ends_in_a_slash_is_no_file(command):
    assert_refused([*command.split(), "new/"], "new/ is a folder")


@posix
@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_nor_is_a_link_to_one(link):
    link("m.data", "alias")
    assert_refused([*PLAN.split(), "alias"], "m.data")
    Path("alias").unlink()
    link("m.onnx", "m.h")
    assert_refused(["export", "m.onnx", "-o", "."], "is also an input")


def test_two_outputs_need_two_files():
    assert_refused(f"{LEGALIZE} -o out --report new/../out".split(), "Choose two names")


@posix
def test_a_loop_of_links_is_bad_input():
    Path("loop").symlink_to("loop")
    for command in (RUN, PLAN, f"{LEGALIZE} -o", "export m.onnx -o"):
        assert_refused([*command.split(), "loop"], "Can't write loop")


def test_an_export_spares_the_program_that_asks_for_it():
    script = Path("wave.py")
    text = """if True:
        import numpy as np, tilewise as tw
        tw.kernel(tw.sin).export(np.ones(8, "f"), target="ascend-a2", directory=".", name="wave")
    """
    script.write_text(text)
    with pytest.raises(tw.TilewiseError, match="is also an input"):
        runpy.run_path(str(script))
    assert script.read_text() == text


def run_apart(*words, **options):
    command = [sys.executable, "-m", "tilewise", *words]
    return subprocess.run(command, stderr=subprocess.PIPE, **options)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("words", ["targets cpu --json", "targets --json", "targets cpu"])
def test_printing_onto_a_full_disk(words):
    with Path("/dev/full").open("w") as full:
        ended = run_apart(*words.split(), stdout=full)
    assert ended.returncode == 2
    assert b"No space left" in ended.stderr
    assert b"Traceback" not in ended.stderr


@posix
@pytest.mark.parametrize("words", ["targets", "targets --json"])
def test_a_closed_pipe_is_not_the_answer_no(words):
    reading, writing = os.pipe()
    os.close(reading)
    ended = run_apart(*words.split(), stdout=writing)
    os.close(writing)
    assert (ended.returncode, ended.stderr) == (2, b"")


def test_a_legacy_encoding_escapes_what_it_lacks():
    Path("chip.toml").write_text('format = 1\nlike = "ax650"\nname = "芯片"', encoding="utf-8")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    ended = run_apart("targets", "chip.toml", stdout=subprocess.PIPE, env=environment)
    assert ended.returncode == 0
    assert ended.stdout.startswith(rb"\u82af\u7247")


def test_an_opset_from_the_future():
    save_model(unary_model("Sin", [8], opset=99), "new.onnx")
    words = "legalize new.onnx --target rk3588 --calibration x.npy -o out.onnx"
    assert_refused(words.split(), "opset 99 is newer")


def test_results_can_be_thrown_away():
    assert cli(*RUN.split(), os.devnull).status == 0
    assert cli(*LEGALIZE.split(), "-o", os.devnull, "--report", os.devnull).status == 0


@pytest.mark.parametrize("target", ["cpu", "ascend-a2"])
def test_a_model_that_no_array_can_feed(target):
    twice = unary_model("Sin")
    twice.graph.input.append(twice.graph.input[0])
    models = {
        "too large for any memory": unary_model("Sin", [2**40, 2**40]),
        "has 70 axes": unary_model("Sin", [1] * 70),
        "2 inputs named 'x'": twice,
    }
    for cause, model in models.items():
        path = save_model(model, "odd.onnx")
        assert_refused(["export", path, "--target", target, "-o", "out"], cause)


def test_an_unforeseen_error_is_not_the_answer_no(monkeypatch):
    monkeypatch.setattr(np.lib.format, "write_array", lambda *_, **__: {}["lost"])
    assert_refused([*RUN.split(), "out.npz"], "KeyError: 'lost'")
