import numpy as np
import pytest

import tilewise as tw
from tests.helpers import cli, make_model, node, save_model, unary_model


@pytest.fixture
def sin(tmp_path):
    return save_model(unary_model("Sin", (37, 255)), tmp_path / "sin.onnx")


def plan(model, *flags):
    return cli("plan", model, "--target", "ascend-a2", *flags)


def test_json_has_the_figures_and_accounts_for_every_byte(sin):
    result = plan(sin, "--tile", "8,64", "--json")
    expected = {
        "tile_shape": [8, 64],
        "tile_count": 20,
        "cores": 20,
        "memory_level": 2,
        "peak_bytes": 14_336,
        "memory_bytes": 196_608,
        "workspace_bytes": 6_144,
    }
    assert result.status == 0
    assert expected.items() <= result.json.items()
    rows = result.json["passes"][0]["memory"]
    ends = np.cumsum([row["bytes"] for row in rows]).tolist()
    assert [*(row["offset"] for row in rows), 196_608] == [0, *ends]


def test_it_prints_the_program_the_memory_table_and_warnings(sin):
    result = plan(sin, "--tile", "8x64", "--memory", "100,000", "--memory-level", "1")
    for words in ("copy in x", "= sin(x)", "copy out %1 to z", "input B", "14,336 of 100,000"):
        assert words in result.stdout
    assert "65,504" in result.stderr


def test_a_tile_that_does_not_fit_exits_1_with_one_that_does(sin, tmp_path):
    result = plan(sin, "--tile", "512,512", "--json", "--report", tmp_path / "plan.html")
    assert (result.status, result.json["ok"]) == (1, False)
    assert result.json["needed_bytes"] == 512 * 512 * 20
    largest = ",".join(map(str, result.json["largest_tile"]))
    assert f"The largest tile that fits is 37x255 (--tile {largest})." in result.stderr
    assert plan(sin, "--tile", largest).status == 0
    assert not (tmp_path / "plan.html").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--tile", "64"], "rank"),
        (["--tile", "0,64"], "positive"),
        (["--tile", "8,-64"], "positive"),
        (["--memory", "-5"], "memory size"),
        (["--memory", "lots"], "whole number of bytes"),
        (["--memory-level", "3"], "0, 1 or 2"),
        (["--target", "rk3588"], "nothing to plan"),
    ],
)
def test_bad_flags_exit_2(sin, flags, words):
    result = plan(sin, *flags, "--json")
    assert result.status == 2
    assert words in result.json["error"]


def test_dynamic_shapes_must_be_fixed_and_within_the_limit(tmp_path):
    model = save_model(unary_model("Exp", ("n",)), tmp_path / "exp.onnx")
    assert "--input-shape" in plan(model).stderr
    assert plan(model, "--input-shape", f"x={2**31 - 1}", "--json").json["cores"] == 48
    refused = plan(model, "--input-shape", f"x={2**31}")
    assert refused.status == 2
    assert "at most 2,147,483,647" in refused.stderr


def test_the_report_has_three_drawings_and_keeps_names_as_text(tmp_path):
    name = "<script>\x1b[2J"
    nodes = [node("Mul", [name, "c"], "z")]
    constants = {"c": np.ones(70_000, np.float32)}
    model = make_model(nodes, {name: [30_000, 70_000]}, {"z": [30_000, 70_000]}, constants)
    result = plan(save_model(model, tmp_path / "m.onnx"), "--report", tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text()
    assert page.count("<svg") == 3
    assert len(page) < 400_000
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "\x1b" not in page + result.stdout


def test_the_report_never_replaces_the_model(sin):
    before = sin.read_bytes()
    assert plan(sin, "--report", sin).status == 2
    assert sin.read_bytes() == before


def test_run_uses_the_tile_machine_and_says_what_it_models(sin, tmp_path):
    x = np.random.default_rng(0).normal(size=(37, 255)).astype(np.float32)
    np.save(tmp_path / "x.npy", x)
    out = tmp_path / "z.npz"
    result = cli("run", sin, "--input", tmp_path / "x.npy", "-o", out, "--target", "ascend-a2")
    assert "models memory" in result.stderr
    assert np.load(out)["z"].tobytes() == tw.sin(x).tobytes()


def test_a_tensor_too_large_for_any_memory_is_refused(tmp_path):
    model = save_model(unary_model("Sin", (4 * 10**9, 4 * 10**9)), tmp_path / "huge.onnx")
    result = plan(model, "--json")
    assert result.status == 2 and "too large" in result.json["error"]


def test_run_exits_1_where_no_tile_fits_and_spares_the_target_file(sin, tmp_path):
    chip, text = tmp_path / "tiny.toml", 'format = 1\nmemory.bytes = 64\ntiles.like = "ascend-a2"'
    chip.write_text(text)
    np.save(tmp_path / "x.npy", np.zeros((37, 255), np.float32))
    command = ("run", sin, "--input", f"x={tmp_path / 'x.npy'}", "--target", chip, "--json")
    result = cli(*command, "-o", tmp_path / "out.npz")
    assert (result.status, result.json["memory_bytes"]) == (1, 64)
    assert "also an input" in cli(*command, "-o", chip).json["error"]
    assert chip.read_text() == text


def test_the_page_draws_accumulators(tmp_path):
    model = save_model(unary_model("Softmax", (4, 150_000)), tmp_path / "softmax.onnx")
    result = plan(model, "--report", tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text(encoding="utf-8")
    assert result.status == 0
    assert "accumulated across" in result.stdout
    assert page.count('<rect class="accumulator"') == 2
    assert "that are accumulated along axis 1" in page
