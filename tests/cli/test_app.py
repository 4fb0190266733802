import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import typer

from tests.helpers import cli
from tilewise._errors import BadValueError
from tilewise.cli import options
from tilewise.cli.app import app, main
from tilewise.cli.output import print_json

COMMANDS = typer.main.get_command(app).commands
ROOT = Path(__file__).parents[2]


def test_the_version_is_the_packages():
    assert cli("--version").stdout == f"tilewise {metadata.version('tilewise')}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_examples(name):
    result = cli(name, "--help")
    assert result.status == 0
    assert f"tilewise {name}" in result.stdout.partition("Examples:")[2]


@pytest.mark.parametrize("name", COMMANDS)
def test_the_manual_has_every_flag(name):
    manual = (ROOT / "docs" / "cli.md").read_text()
    shared = manual.partition("## Flags of several commands")[2].partition("\n## ")[0]
    own = manual.partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    assert f"tilewise {name}" in own
    for parameter in COMMANDS[name].params:
        if parameter.opts[0].startswith("-"):
            assert parameter.opts[0] in own + shared


def test_no_command_or_an_unknown_one_is_bad_usage():
    assert cli().status == 2
    result = cli("rnu", "--json")
    assert (result.status, result.json["ok"]) == (2, False)
    assert "'run'" in result.json["error"]


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "tilewise", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"onnx", "onnxruntime", "scipy", "matplotlib", "torch"}


def test_the_shell_completes_flags(monkeypatch, capsys):
    monkeypatch.setenv("_TILEWISE_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "tilewise run --qu")
    monkeypatch.setenv("COMP_CWORD", "2")
    with pytest.raises(SystemExit):
        main([])
    assert capsys.readouterr().out.split() == ["--quantize"]


def test_json_is_strict(capsys):
    print_json({"a": np.float32(0.5), "b": (float("nan"), np.array([np.inf])), "c": Path("p")})
    assert json.loads(capsys.readouterr().out) == {"a": 0.5, "b": [None, [None]], "c": "p"}


@pytest.mark.parametrize("text", ["8,64", "8x64", "8X64", "[8, 64]", "(8,64,)"])
def test_sizes_are_read_as_people_write_them(text):
    assert options.parse_input_shapes([f"a:0={text}"]) == {"a:0": (8, 64)}


@pytest.mark.parametrize("text", ["", "0,4", "-1,4", "1.5", "N,3", "9" * 30])
def test_other_sizes_are_refused(text):
    with pytest.raises(BadValueError, match="--tile needs positive whole numbers"):
        options.parse_sizes(text, "--tile")
