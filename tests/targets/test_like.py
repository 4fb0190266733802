"""A target file that is like another."""

from dataclasses import replace

import pytest

from tests.helpers import cli, make_model, node
from tilewise._errors import BadValueError
from tilewise.targets.catalog import load_target, target_names
from tilewise.targets.deployment import deploy
from tilewise.targets.limits import Argument


def write(folder, text, name="mine.toml"):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"format = 1\n{text}")
    return path


@pytest.mark.parametrize("name", target_names())
def test_all_is_inherited_but_what_is_true_of_one_chip(tmp_path, name):
    path = write(tmp_path, f"like = '{name.upper()}'")
    base = load_target(name)
    own = {"name": "mine", "argument": str(path), "description": "", "parts": ()}
    assert load_target(path) == replace(base, **own, toolchain=replace(base.toolchain, judged=""))


def test_entries_are_exceptions_unless_the_op_is_dropped(tmp_path):
    only_squares = "[[ops]]\nnames = 'Pow'\nstatus = 'npu'\nlimits.Y = 2"
    cube = {"Y": Argument((3,), ())}
    assert deploy(write(tmp_path, f"like = 'AX630C'\n{only_squares}")).runs("Pow", cube)
    mine = deploy(write(tmp_path, f"like = 'ax620e'\ndrop = ['OPS.pow']\n{only_squares}"))
    assert mine.runs("Pow", {"Y": Argument((2,), ())})
    assert not mine.runs("Pow", cube)


def test_tables_keys_and_single_ops_can_be_dropped(tmp_path):
    drop = "['memory.workspace_bytes', 'patterns', 'ops.Sin', 'tiles.ops.add']"
    target = load_target(write(tmp_path, f"like = 'ax620e'\ndrop = {drop}"))
    assert (target.memory.bytes, target.memory.workspace_bytes) == (720_640, None)
    assert not target.patterns
    assert load_target("ax620e").ops.keys() - target.ops.keys() == {"sin"}
    assert {"add", "subtract"} & {name for op in target.tiles.ops for name in op.names} == {
        "subtract"
    }


def test_tables_merge_key_by_key(tmp_path):
    text = "like = 'rk3588'\ntoolchain.max_opset = 21\nquantization.types = ['int8']"
    target = load_target(write(tmp_path, text))
    assert (target.toolchain.name, target.toolchain.max_opset) == ("rknn-toolkit2", 21)
    assert list(target.schemes) == ["int8"]
    assert target.schemes["int8"].fuses_conv_clip


def test_a_source_vouches_only_for_what_it_said(tmp_path):
    text = """like = 'ax620e'
        memory.bytes = 1024
        sources.docs = 'our manual'
        ops = [{ names = 'Cos', status = 'npu', source = 'docs' }]"""
    mine = deploy(write(tmp_path, text))
    assert mine.judge("Cos").source == "our manual"
    assert mine.judge("Add").source == load_target("ax620e").sources["docs"]
    assert mine.target.memory.source == ""


def test_a_path_is_relative_to_the_file_that_names_it(tmp_path):
    write(tmp_path, "like = 'rk3588'\nunlisted = 'unsupported'", "family/base.toml")
    write(tmp_path, "like = 'base.toml'", "family/middle.toml")
    path = write(tmp_path, r"like = '..\family\middle.toml'", "boards/mine.toml")
    assert (deploy(path).judge("STFT").status, deploy(path).runs("Add")) == ("unsupported", True)


def test_a_report_never_replaces_an_inherited_file(tmp_path):
    base = write(tmp_path, "like = 'ascend-a2'", "base.toml")
    model = tmp_path / "sin.onnx"
    model.write_bytes(
        make_model([node("Sin", "x", "y")], {"x": [8]}, {"y": [8]}).SerializeToString()
    )
    result = cli("plan", model, "--target", write(tmp_path, "like = 'base.toml'"), "--report", base)
    assert (result.status, "ascend-a2" in base.read_text()) == (2, True)
    assert "also an input" in result.stderr


def test_a_chain_has_at_most_eight_files(tmp_path):
    write(tmp_path, "unlisted = 'unsupported'", "1.toml")
    for number in range(2, 10):
        write(tmp_path, f"like = '{number - 1}.toml'", f"{number}.toml")
    assert load_target(tmp_path / "8.toml").unlisted == "unsupported"
    with pytest.raises(BadValueError, match="over 8 files"):
        load_target(tmp_path / "9.toml")


@pytest.mark.parametrize(
    ("mine", "other", "message"),
    [
        ("like = 'mine.toml'", "", "circle: mine.toml -> mine.toml"),
        ("like = 'other.toml'", "like = './mine.toml'", "mine.toml -> other.toml -> mine.toml"),
        ("like = 'rk3858'", "", "mine.toml: like .* Did you mean rk3588"),
        ("like = 'gone.toml'", "", "mine.toml: like .*gone.toml does not exist"),
        ("like = 3", "", "like must be text"),
        ("like = 'other.toml'", "memory.bytes = 0", "other.toml: memory.bytes must be positive"),
        ("like = 'ax650'\n[[ops]]\nnames = 'Sin'", "", r"mine.toml: ops\[0\].status is missing"),
        ("like = 'ax650'\ntoolchain.nmae = 'x'", "", "Did you mean name"),
        ("like = 'ax650'\ntoolchain = 3", "", "toolchain must be a table"),
        ("like = 'ax650'\ndrop = 'Sigmoid'", "", "not inherited. Did you mean ops.sigmoid"),
        ("drop = 'ops.Sin'", "", "there is none"),
    ],
)
def test_a_fault_is_blamed_on_the_file_that_has_it(tmp_path, mine, other, message):
    write(tmp_path, other, "other.toml")
    with pytest.raises(BadValueError, match=message):
        load_target(write(tmp_path, mine))
