from dataclasses import replace
from pathlib import Path

import pytest

from tilewise._errors import BadValueError
from tilewise.targets.catalog import load_target
from tilewise.targets.deployment import deploy
from tilewise.targets.limits import Argument
from tilewise.targets.target import Scheme

FORMAT_1 = Path(__file__).parents[1] / "released/target_1.toml"


def test_format_1_keeps_its_meaning():
    target = load_target(FORMAT_1)
    assert (target.name, target.parts) == ("acme-n2", ("N2", "N2-Lite"))
    assert (target.toolchain.min_opset, target.toolchain.max_opset) == (13, 18)
    assert (target.memory.bytes, target.memory.workspace_bytes) == (2**20, 2**16)
    newest = deploy(target)
    assert newest.toolchain == "acmec 2.0"
    assert newest.scheme == Scheme("int16", True, True, "int16", False, False, False, "manual")
    assert target.schemes["int8"] == Scheme(
        "int8", True, False, "int8", False, False, False, "manual"
    )
    assert target.schemes["float16"].weights == "float16"
    assert newest.judge("Add").source == "acmec 2.0 manual, chapter 4"
    assert newest.judge_pattern("Gelu", "(x*(Erf(x/1.414214)+1))*0.5").status == "npu"
    assert newest.judge_pattern("Gelu", "(x*0.5)*(Erf(x/1.414214)+1)") is None


@pytest.mark.parametrize(
    ("op", "options", "status"),
    [
        ("Sin", {"toolchain": "1.1"}, "npu"),
        ("Sin", {"toolchain": "1.2"}, "broken"),
        ("Sin", {"toolchain": "v1.9.3-patch1"}, "broken"),
        ("Sin", {"toolchain": "1.10.0"}, "npu"),
        ("Sin", {"avoid": ["sin"]}, "unsupported"),
        ("Sqrt", {}, "cpu"),
        ("Sqrt", {"quantize": "float16"}, "npu"),
        ("Tanh", {}, "unknown"),
        ("Cos", {}, "unsupported"),
        ("com.acme.Swirl", {}, "npu"),
    ],
)
def test_status_depends_on_version_and_type(op, options, status):
    assert deploy(FORMAT_1, **options).judge(op).status == status


@pytest.mark.parametrize(
    ("op", "arguments", "status"),
    [
        ("Pow", {"Y": Argument((0.10000000149,), ())}, "npu"),
        ("Pow", {"Y": Argument((3,), ())}, "cpu"),
        ("Pow", {"Y": Argument((2, 2), (2,))}, "cpu"),
        ("Pow", {"Y": Argument(constant=False)}, "cpu"),
        ("ConvTranspose", {"dilations": Argument((1, 2)), "group": Argument((2,))}, "npu"),
        ("ConvTranspose", {"dilations": Argument((1, 3))}, "unsupported"),
        ("ConvTranspose", {"auto_pad": Argument(("VALID",))}, "unsupported"),
        ("ConvTranspose", {"group": Argument((3,))}, "unsupported"),
        ("ConvTranspose", {"output_shape": Argument((4, 4))}, "unsupported"),
        ("ConvTranspose", {"X": Argument(shape=(1, 2, 3, 4, 5))}, "unsupported"),
        ("ConvTranspose", {"output_padding": Argument((1, 1))}, "unsupported"),
        ("ConvTranspose", {"output_padding": Argument((1,)), "pads": Argument((0, 1))}, "npu"),
        (
            "ConvTranspose",
            {"output_padding": Argument((1,)), "pads": Argument((1, 0))},
            "unsupported",
        ),
        ("PRelu", {"slope": Argument(shape=(1, 8, 1, 1))}, "npu"),
        ("PRelu", {"slope": Argument(shape=(8,))}, "npu"),
        ("PRelu", {"slope": Argument(shape=(1, 1, 8, 1))}, "unsupported"),
        ("Max", {"data_0": Argument(shape=(2, 3)), "data_1": Argument(shape=(2, 3))}, "npu"),
        ("Max", {"data_0": Argument(shape=(2, 3)), "data_1": Argument(shape=(3,))}, "unsupported"),
    ],
)
def test_limits(op, arguments, status):
    verdict = deploy(FORMAT_1).judge(op, arguments)
    assert verdict.status == status
    assert status == "npu" or any(f"{name} is " in verdict.reason for name in arguments)


@pytest.mark.parametrize(
    ("when", "argument", "is_covered"),
    [
        ("1", Argument((1,)), True),
        ("1", Argument((2,)), False),
        ("1", Argument(), False),
        ("1", None, False),
        ("{ absent = true }", None, True),
        ("{ reaches = 5 }", Argument((1, 5)), True),
        ("{ reaches = 5 }", Argument((4, 4)), False),
        ("{ reaches = 5 }", Argument(("text",)), False),
        ("{ equals = [1, 0] }", Argument((1, 0)), True),
        ("{ equals = [1, 0] }", Argument((0, 1)), False),
        ("{ equals = [1, 0] }", Argument((1, 0, 2)), False),
        ("{ written = true }", Argument((0,)), True),
        ("{ written = true }", Argument((0,), written=False), False),
        ("{ scalar = true }", Argument(shape=()), True),
        ("{ scalar = true }", Argument(), False),
    ],
)
def test_when_covers_only_what_is_known_to_be_so(tmp_path, when, argument, is_covered):
    entry = "[[ops]]\nnames = 'Op'\nstatus = '%s'\n"
    path = tmp_path / "chip.toml"
    path.write_text(f"format = 1\n{entry % 'npu'}{entry % 'cpu'}when.a = {when}")
    verdict = deploy(path).judge("Op", {} if argument is None else {"a": argument})
    assert verdict.status == ("cpu" if is_covered else "npu")
    assert ("when a is " in verdict.reason) == is_covered


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "chip.toml"
    text = FORMAT_1.read_text().replace('"npu"', '"NPU"').replace('"int8"', '"Int8"')
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert replace(load_target(path), argument=str(FORMAT_1)) == load_target(FORMAT_1)


def test_the_shortest_file_knows_nothing(tmp_path):
    (tmp_path / "mine.toml").write_text("format = 1")
    deployment = deploy(str(tmp_path / "mine.toml"))
    assert (deployment.target.name, deployment.judge("Sin").status) == ("mine", "unknown")
    assert deployment.target.takes_onnx


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('name = "x"', "format is missing"),
        ("format = 2\nnovelty = 1", "reads format 1 only"),
        ("format = 1\nname = ", "not valid TOML"),
        ("format = 1\nunlised = 'unknown'", "Did you mean unlisted"),
        ("format = 1\n[toolchain]\nversions = [3.3]", "versions must be text in quotes"),
        ("format = 1\n[toolchain]\nversions = ['new']", "not a toolchain version"),
        ("format = 1\n[toolchain]\nmin_opset = 13\nmax_opset = 11", "above max_opset"),
        ("format = 1\n[memory]\nbytes = -1", r"memory.bytes must be positive"),
        ("format = 1\n[quantization]\ntypes = ['int8']\ndefault = 'uint8'", "one of int8"),
        ("format = 1\n[quantization]\nquantizer = 'aimet'", "one of none, onnxruntime-qnn"),
        ("format = 1\n[[ops]]\nnames = ['Sin']", r"ops\[0\].status is missing"),
        ("format = 1\n[[ops]]\nnames = ['Sin']\nstatus = 'ok'", "one of npu"),
        ("format = 1\n[[ops]]\nnames = 'Sin Cos'\nstatus = 'npu'", "one by one"),
        ("format = 1\n[[ops]]\nnames = 'Sin'\nstatus = 'npu'\nlimits.a = [[1]]", "limits.a must"),
        ("format = 1\n[[patterns]]\nnames = 'Swirl'\nstatus = 'npu'", "one of Gelu"),
        pytest.param("format = 1\na = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * (2**20 + 1), "too large", id="large"),
    ],
)
def test_a_broken_file_is_refused_with_its_name(tmp_path, text, message):
    path = tmp_path / "chip.toml"
    path.write_text(text)
    with pytest.raises(BadValueError, match=message) as caught:
        load_target(path)
    assert str(path) in str(caught.value)
