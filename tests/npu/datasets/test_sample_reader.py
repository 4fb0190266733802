"""Calibration uses all that it is given, or says what it left out."""

import sys
import zipfile

import numpy as np
import pytest
from PIL import Image

import tilewise.onnx
from tests.helpers import cli, make_model, node, npy_bytes, save_model, unary_model, write_tar
from tilewise._errors import BadValueError
from tilewise.frontends.onnx.tensors import TensorSpec
from tilewise.npu.datasets.samples import JoinedSamples, Samples

SHAPE = (1, 3, 2, 2)
X = [TensorSpec("x", np.dtype("float32"), SHAPE)]
ONES = npy_bytes(np.ones(SHAPE))


@pytest.mark.parametrize("suffix", ["webp", "tif", "TIFF", "jfif", "gif", "ppm"])
def test_other_kinds_of_image_are_read(tmp_path, suffix):
    Image.new("RGB", (2, 2), (9, 9, 9)).save(tmp_path / "a.png")
    Image.new("RGB", (2, 2), (200, 100, 50)).save(tmp_path / f"b.{suffix}", lossless=True)
    _, other = Samples(tmp_path, X)
    np.testing.assert_allclose(other["x"][0, :, 0, 0], [200, 100, 50], atol=2)


def test_images_that_would_be_misread_are_refused(tmp_path):
    pages = [Image.new("L", (2, 2), level) for level in (0, 255)]
    pages[0].save(tmp_path / "stack.tif", save_all=True, append_images=pages[1:])
    with pytest.raises(BadValueError, match="several images"):
        list(Samples(tmp_path / "stack.tif", X))
    Image.new("F", (2, 2), 0.5).save(tmp_path / "depth.tif")
    with pytest.raises(BadValueError, match="32-bit pixels"):
        list(Samples(tmp_path / "depth.tif", X))


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_a_linked_folder_is_read_once(tmp_path):
    for name in ("data", "far"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.npy").write_bytes(ONES)
    (tmp_path / "data" / "more").symlink_to(tmp_path / "far")
    (tmp_path / "far" / "back").symlink_to(tmp_path / "data")
    assert Samples(tmp_path / "data", X).count == 2


def test_what_is_left_out_is_named(tmp_path):
    files = {f"{index}.txt": b"label" for index in range(30)}
    files |= {"0.npy": ONES, "z.heic": b"?", ".old/1.npy": ONES, "._0.npy": b"?", ".DS_Store": b"?"}
    [note] = Samples(write_tar(tmp_path / "data.tar", files), X).notes
    assert all(word in note for word in ("z.heic", ".old/1.npy", "0.txt", "and 22 more"))

    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive, pytest.warns(match="Duplicate"):
        for name in ("0.npy", "0.npy", "1.npy"):
            archive.writestr(name, ONES)
    few = Samples(tmp_path / "data.zip", X, limit=1)
    assert "an earlier 0.npy" in few.notes[0]
    assert "first 1 of the 2" in few.notes[1]
    assert "1 to 2 samples" in JoinedSamples([few, Samples(tmp_path / "data.zip", X)]).notes[-1]


@pytest.mark.parametrize(("target", "scale"), [("rk3588", 2 / 255), ("ax650", 100 / 255)])
def test_mean_and_std_reach_arrays_as_in_the_vendors_tool(tmp_path, target, scale):
    model = save_model(unary_model("Abs", SHAPE), tmp_path / "m.onnx")
    x = np.zeros(SHAPE, np.uint8)
    x[0, :, 0, 0] = 20, 40, 100
    np.savez(data := tmp_path / "x.npz", x=x, label=3)
    words = "--target", target, "--calibration", data, "--mean", "10,20,50", "--std", "10,20,50"
    result = cli("run", model, "--input", data, *words, "-o", tmp_path / "z.npz", "--json").json
    assert result["tensors"]["x"]["scale"] == pytest.approx(scale)
    legalized = cli("legalize", model, *words, "-o", tmp_path / "out.onnx", "--json").json
    for notes in (" ".join(result["notes"]), " ".join(legalized["notes"])):
        assert "not read: label" in notes
        assert ("were not applied to x" in notes) == (target == "ax650")


def test_a_rewrite_is_fitted_to_the_normalized_range():
    x = np.linspace(0, 255, 768, dtype=np.float32).reshape(1, 3, 16, 16)
    model = unary_model("Atan", x.shape)
    options = {"target": "rk3588", "avoid": ["Atan"]}
    raw = tilewise.onnx.legalize(model, calibration=iter([{"x": x}]), mean=128, std=64, **options)
    ready = tilewise.onnx.legalize(model, calibration=[{"x": (x - 128) / 64}], **options)
    assert raw.rewrites
    assert raw.model == ready.model


@pytest.mark.parametrize("inputs", [["x=x.npy", "w=w.npy"], ["both.npz"]])
def test_run_feeds_an_initializer_that_is_an_input(tmp_path, monkeypatch, inputs):
    monkeypatch.chdir(tmp_path)
    x, w = np.float32([1, 2]), np.float32([3, 4])
    model = make_model([node("Mul", "x w", "y")], {"x": [2], "w": [2]}, {"y": [2]}, {"w": x})
    np.save("x.npy", x)
    np.save("w.npy", w)
    np.savez("both.npz", x=x, w=w)
    for more in ([], ["--calibration", "x.npy"]):
        cli("run", save_model(model, "m.onnx"), "--input", *inputs, *more, "-o", "y.npz")
        with np.load("y.npz") as outputs:
            np.testing.assert_allclose(outputs["y"], [3, 8], atol=0.05)
