import numpy as np
import onnxruntime
import pytest

from tests.c_programs import ARM, NATIVE, Call, run_calls
from tests.helpers import cli, make_model, node, save_model, unary_model

RANDOM = np.random.default_rng(5)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def per_channel_model(batch):
    nodes = [node("Mul", "x w", "m"), node("Add", "m full", "y")]
    constants = {"w": normal(3, 1), "full": normal(1, 3, 10)}
    return make_model(nodes, {"x": [batch, 3, 10]}, {"y": [batch, 3, 10]}, constants)


def test_sin_gets_a_name_that_libm_does_not_own(tmp_path):
    model = save_model(unary_model("Sin", ["N", 255]), tmp_path / "sin.onnx")
    result = cli("export", model, "--target", "aarch64", "-o", tmp_path / "new" / "dir", "--json")
    files = [tmp_path / "new" / "dir" / f"sin_kernel.{end}" for end in "oh"]
    assert result.status == 0 and result.json["files"] == list(map(str, files))
    assert "void sin_kernel(const float *x, float *z, size_t count);" in files[1].read_text()
    aarch64 = 183
    assert files[0].read_bytes()[:4] == b"\x7fELF" and files[0].read_bytes()[18] == aarch64


@pytest.mark.parametrize("toolchain", [NATIVE, ARM])
def test_models_link_into_one_program_and_agree_with_onnxruntime(toolchain, tmp_path):
    odd = ["*/ #error", "int"]
    nodes = [node("Sub", odd, ["0"]), node("Less", odd, ["count"])]
    named = make_model(nodes, {odd[0]: ["N"], odd[1]: []}, {"0": ["N"], "count": ("bool", ["N"])})
    per_axis = make_model(
        [node("DequantizeLinear", "q scale", "y", axis=0)],
        {"q": ("int8", [3, 20]), "scale": [3]},
        {"y": [3, 20]},
    )
    cases = {
        "named": (named, [normal(50), normal()], ()),
        "constants": (per_channel_model("N"), [normal(4, 3, 10)], ("--input-shape", "x=1,3,10")),
        "per_axis": (per_axis, [np.arange(60, dtype=np.int8).reshape(3, 20), normal(3)], ()),
    }
    calls = []
    for name, (model, inputs, flags) in cases.items():
        path = save_model(model, tmp_path / f"{name}.onnx")
        result = cli("export", path, "--target", toolchain.target, "-o", tmp_path, *flags)
        assert result.status == 0, result.stderr
        feeds = {it.name: array for it, array in zip(model.graph.input, inputs, strict=True)}
        calls.append(Call(name, inputs, onnxruntime.InferenceSession(path).run(None, feeds)))
    for call, results in zip(calls, run_calls(toolchain, tmp_path, calls), strict=True):
        for result, expected in zip(results, call.outputs, strict=True):
            assert np.array_equal(result, expected)


def test_precision_and_name_reach_the_files(tmp_path):
    model = save_model(unary_model("Exp"), tmp_path / "model.onnx")
    objects = []
    for precision in ("fast", "exact"):
        cli("export", model, "-o", tmp_path, "--name", "f", "--precision", precision)
        assert f'precision "{precision}"' in (tmp_path / "f.h").read_text()
        objects.append((tmp_path / "f.o").stat().st_size)
    assert objects[0] < objects[1]


def test_an_ascend_target_gets_pypto_source(tmp_path):
    model = save_model(per_channel_model(1), tmp_path / "scale.onnx")
    result = cli("export", model, "--target", "ascend-a2", "-o", tmp_path)
    assert result.status == 0 and "constants after its inputs: w, full" in result.stderr
    assert "def scale(" in (tmp_path / "scale.py").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--target", "cpu"), "--input-shape x=N,3,10"),
        (("--target", "cuda"), "nothing to export"),
        (("--target", "rk3588"), "legalize"),
        (("--name", "cos"), "cos_kernel"),
        (("--name", "../up"), "Use up"),
    ],
)
def test_bad_requests_exit_2_and_write_nothing(tmp_path, flags, message):
    model = save_model(per_channel_model("N"), tmp_path / "model.onnx")
    result = cli("export", model, "-o", tmp_path / "out", *flags)
    assert result.status == 2 and message in result.stderr
    assert list(tmp_path.iterdir()) == [model]


def test_a_file_in_place_of_the_folder_is_kept(tmp_path):
    model = save_model(unary_model("Exp"), tmp_path / "model.onnx")
    before = model.read_bytes()
    result = cli("export", model, "-o", model)
    assert result.status == 2 and "Name a folder" in result.stderr
    assert model.read_bytes() == before
