import os

import pytest

from tests.helpers import cli, make_model, node, save_model, sin_case


def test_the_sin_case(tmp_path):
    folder = tmp_path / "my models"
    folder.mkdir()
    model, _ = sin_case(folder)
    result = cli("check", model, "--target", "AX630C", "--toolchain", "3.3")
    assert result.status == 1
    quoted = f'"{model}"' if os.name == "nt" else f"'{model}'"
    assert result.stdout.splitlines()[:2] == [
        "/Sin (Sin): listed for ax620e, but Pulsar2 3.3 fails to build it.",
        f"Upgrade to 3.4, or rewrite it: tilewise legalize {quoted} "
        "--target ax620e --toolchain 3.3 --calibration DATA -o OUT.onnx",
    ]
    assert cli("check", model, "--target", "ax650").status == 0
    report = cli("check", model, "--target", "ax650", "--avoid", "Sin", "Cos", "--json").json
    assert not report["ok"]
    assert report["problems"][0].items() >= {"node": "/Sin", "status": "unsupported"}.items()


def test_nodes_are_grouped_and_their_names_stay_text(tmp_path):
    names = ["[bold]a[/bold]", "\x1b[2Jb\nc"]
    nodes = [node("Tan", "x", "a", name=names[0]), node("Acos", "a", "b")]
    nodes.append(node("Tan", "b", "y", name=names[1]))
    model = save_model(make_model(nodes, {"x": [2]}, {"y": [2]}), tmp_path / "m.onnx")
    lines = cli("check", model, "--target", "ax650").stdout.splitlines()
    assert lines[0].startswith("2 nodes (Tan): ")
    assert lines[1] == r"  [bold]a[/bold]  \x1b[2Jb\nc"
    assert lines[-1].startswith("3 problems")


def test_flags_win_over_the_config(tmp_path):
    model, _ = sin_case(tmp_path)
    config = tmp_path / "config.json"
    config.write_text('{"input": "sin.onnx", "target_hardware": "AX620E"}')
    old = ("--config", config, "--toolchain", "3.3")
    assert cli("check", *old).status == 1
    assert cli("check", *old, "--target", "ax650").status == 0
    config.write_text("{}")
    assert "Pulsar2 builds for AX650" in cli("check", model, *old).stdout
    assert 'has no "input"' in cli("check", *old).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "No target"),
        (("--target", "ax62e"), "Did you mean ax620e"),
        (("--config", "no.json"), "exist"),
    ],
)
def test_bad_usage(tmp_path, flags, message):
    result = cli("check", sin_case(tmp_path)[0], *flags, "--json")
    assert result.status == 2
    assert message in result.json["error"]
