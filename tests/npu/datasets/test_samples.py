import io
import pickle
import tarfile
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

from tests.helpers import npy_bytes, write_tar
from tilewise._errors import BadTypeError, BadValueError, TilewiseError
from tilewise.frontends.onnx.tensors import TensorSpec
from tilewise.npu.datasets import array_files, sample_files
from tilewise.npu.datasets.samples import JoinedSamples, Samples


def spec(name="x", shape=(1, 4), dtype=np.float32):
    return TensorSpec(name, np.dtype(dtype), shape)


X = [spec()]
FILES = {f"data/{n}.npy": npy_bytes(np.full((1, 4), n, np.float32)) for n in (10, 1, 2)}
JUNK = dict.fromkeys(
    ["__MACOSX/data/1.npy", "data/._1.npy", ".DS_Store", "data/README.md", "Thumbs.db"], b"junk"
)


def pack(folder, kind, files):
    path = folder / f"set{kind}"
    if kind == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif kind:
        write_tar(path, files, "w" if kind == ".tar" else "w:gz")
    else:
        path.mkdir()
        for name, content in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(content)
    return path


def firsts(samples, name="x"):
    return [sample[name].flat[0] for sample in samples]


def only(path, inputs=X, **options):
    (sample,) = Samples(path, inputs, **options)
    return sample[inputs[0].name]


@pytest.mark.parametrize("kind", ["", ".tar", ".tar.gz", ".TGZ", ".zip"])
def test_every_container_gives_the_same_samples_without_unpacking(tmp_path, kind):
    path = pack(tmp_path, kind, JUNK | FILES)
    before = sorted(tmp_path.rglob("*"))
    samples = Samples(path, X)
    assert sorted(firsts(samples)) == sorted(firsts(samples)) == [1, 2, 10]
    assert samples.count == 3
    assert firsts(Samples(path, X, limit=2)) == [1, 2]
    assert Samples(path, X, limit=-1).count == 3
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("kind", ["", ".tar", ".zip"])
def test_a_container_without_samples_is_empty(tmp_path, kind):
    with pytest.raises(BadValueError, match="is empty"):
        Samples(pack(tmp_path, kind, JUNK), X)


@pytest.mark.parametrize("kind", [".tar", ".tar.gz", ".zip"])
def test_a_cut_off_archive_is_never_taken_for_a_smaller_one(tmp_path, kind):
    path = pack(tmp_path, kind, FILES)
    whole = path.read_bytes()
    end = 3 * 1024 if kind == ".tar" else len(whole) - 30
    for length in range(16, end, 64 if kind == ".tar" else 16):
        path.write_bytes(whole[:length])
        with pytest.raises(BadValueError, match="cut off"):
            list(Samples(path, X))


def test_a_huge_member_is_refused_by_its_header(tmp_path):
    member = tarfile.TarInfo("0.npy")
    member.size = 2**40
    (tmp_path / "huge.tar").write_bytes(member.tobuf())
    with pytest.raises(BadValueError, match="limit of 2 GiB"):
        Samples(tmp_path / "huge.tar", X)


@pytest.mark.parametrize("kind", [".tar.gz", ".zip"])
@pytest.mark.parametrize(
    ("module", "limit"), [(array_files, "MAX_UNPACKED_BYTES"), (sample_files, "MAX_ARCHIVE_FILES")]
)
def test_an_archive_past_a_limit_is_refused(tmp_path, monkeypatch, kind, module, limit):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(BadValueError, match="limit"):
        Samples(pack(tmp_path, kind, FILES), X)


def test_links_in_a_tar_are_followed_only_within_it(tmp_path):
    path = write_tar(tmp_path / "set.tar", FILES)

    def add_link(name, kind):
        link = tarfile.TarInfo(name)
        link.type, link.linkname = kind, "data/2.npy"
        with tarfile.open(path, "a") as archive:
            archive.addfile(link)

    add_link("hard.npy", tarfile.LNKTYPE)
    assert sorted(firsts(Samples(path, X))) == [1, 2, 2, 10]
    add_link("soft.npy", tarfile.SYMTYPE)
    with pytest.raises(BadValueError, match=r"soft\.npy is a link"):
        Samples(path, X)


def test_a_list_is_read_as_people_write_it(tmp_path):
    folder = pack(tmp_path, "", FILES | {"my data/it's.npy": FILES["data/2.npy"]})
    lines = ["# samples", "data\\10.npy ", "", '"./data/1.npy"  # first', "my data/it's.npy"]
    (folder / "dataset.txt").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert firsts(Samples(folder / "dataset.txt", X)) == [10, 1, 2]


def test_a_list_has_one_path_for_each_input(tmp_path):
    listing = pack(tmp_path, "", FILES) / "dataset.txt"
    listing.write_text("data/1.npy data/2.npy\n")
    assert firsts(Samples(listing, [spec("a"), spec("b")]), "b") == [2]
    with pytest.raises(BadValueError, match="line 1: 2 paths for 1"):
        Samples(listing, X)
    listing.write_text("data/1.npy\ndata/7.npy\n")
    with pytest.raises(BadValueError, match=r"line 2: .*7\.npy does not exist"):
        Samples(listing, X)


def test_an_npz_holds_an_array_for_each_input(tmp_path):
    np.savez_compressed(tmp_path / "s.npz", b=np.full(4, 2), a=np.ones(4), label=3)
    (sample,) = Samples(tmp_path / "s.npz", [spec("a"), spec("b")])
    assert {name: array.tolist() for name, array in sample.items()} == {
        "a": [[1] * 4],
        "b": [[2] * 4],
    }
    with pytest.raises(BadValueError, match="inputs are: x"):
        only(tmp_path / "s.npz")


def test_separate_data_sets_are_paired_by_name(tmp_path):
    forward = write_tar(tmp_path / "a.tar", FILES)
    backward = write_tar(tmp_path / "b.tar.gz", dict(reversed(FILES.items())), "w:gz")
    joined = JoinedSamples([Samples(forward, [spec("a")]), Samples(backward, [spec("b")])])
    assert firsts(joined, "a") == firsts(joined, "b") == [1, 2, 10]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6).reshape(2, 3),
        np.arange(6.0).reshape(1, 1, 2, 3),
        np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3)),
    ],
)
def test_dtype_byte_order_and_leading_axes_are_adapted(tmp_path, array):
    np.save(tmp_path / "s.npy", array)
    expected = np.arange(6, dtype=np.float32).reshape(1, 2, 3)
    actual = only(tmp_path / "s.npy", [spec(shape=("batch", 2, 3))])
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_bfloat16_survives_an_npy_file(tmp_path):
    np.save(tmp_path / "s.npy", np.full(4, 1.5, ml_dtypes.bfloat16))
    assert only(tmp_path / "s.npy", [spec(dtype=ml_dtypes.bfloat16)]).tolist() == [[1.5] * 4]


def test_raw_files_take_the_inputs_dtype_and_shape(tmp_path):
    np.arange(8, dtype=np.float32).tofile(tmp_path / "s.bin")
    assert only(tmp_path / "s.bin", [spec(shape=("n", 4))]).tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(BadValueError, match=r"32 bytes.*takes 16"):
        only(tmp_path / "s.bin")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("s.npy", b"", "is empty"),
        ("s.npy", b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("s.npy", npy_bytes(np.ones(4))[:-1], "cut off"),
        ("s.npy", npy_bytes(np.ones(4))[:40], "cut off"),
        ("s.npy", b"1,2,3,4", "not an .npy"),
        ("s.npy", npy_bytes(np.array({"x": np.ones(4)})), r"pickled.*\.npz"),
        ("s.npy", pickle.dumps(np.ones(4)), "pickled"),
        ("s.pkl", pickle.dumps(np.ones(4)), "pickled"),
        ("s.npy", npy_bytes(np.ones(5)), r"\[5\], but input 'x' needs \[1, 4\]"),
        ("s.npy", npy_bytes(np.ones((9, 4))), "several samples"),
        ("s.npy", npy_bytes(np.array([1, 2, np.nan, 4])), "NaN"),
        ("s.npy", npy_bytes(np.full(4, 1e300)), "infinite in float32"),
        ("s.npy", npy_bytes(np.array(list("1234"))), "Convert it to float32"),
        ("s.npy", npy_bytes(np.ones(4, complex)), "Convert it to float32"),
        ("s.npz", b"PK\x03\x04 and no more", "cut off"),
        ("s.csv", b"1,2,3,4", "format"),
        ("s.png", b"no image", "not NCHW"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_sample_is_named_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TilewiseError, match=f"{name}.*{cause}"):
        only(tmp_path / name)


def test_a_false_header_allocates_nothing(tmp_path):
    with (tmp_path / "s.npy").open("wb") as stream:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**50,)}
        np.lib.format.write_array_header_1_0(stream, header)
    with pytest.raises(BadValueError, match="cut off"):
        only(tmp_path / "s.npy", [spec(shape=("n",))])


def test_an_integer_input_takes_only_values_that_it_holds():
    tokens = [spec(dtype=np.uint8)]
    assert only([{"x": [1.0, 2.0, 3.0, 255.0]}], tokens).tolist() == [[1, 2, 3, 255]]
    for wrong in (0.5, 256, -1):
        with pytest.raises(BadTypeError, match="can't hold"):
            only([{"x": [wrong] * 4}], tokens)


def test_images_are_resized_normalized_and_laid_out(tmp_path):
    path = tmp_path / "s.PNG"
    Image.new("RGBA", (9, 7), (10, 20, 30, 255)).save(path)
    nchw, nhwc = [spec(shape=(1, 3, 5, 6))], [spec(shape=("n", 5, 6, 3))]
    planes = only(path, nchw, mean=[2, 4, 6], std=4)
    assert planes.shape == (1, 3, 5, 6)
    assert planes[0, :, 4, 5].tolist() == [2, 4, 6]
    assert only(path, nhwc, bgr=True)[0, 4, 5].tolist() == [30, 20, 10]
    assert only(path, [spec(shape=(1, 1, "h", "w"))]).shape == (1, 1, 7, 9)
    for options, cause in [({"mean": [1, 2]}, "3 channel"), ({"std": 0}, "can't be 0")]:
        with pytest.raises(BadValueError, match=cause):
            only(path, nchw, **options)


def test_a_16_bit_image_is_scaled_and_a_cut_off_one_refused(tmp_path):
    gray = [spec(shape=(1, 1, 8, 8))]
    Image.fromarray(np.full((8, 8), 0x8080, np.uint16)).save(tmp_path / "s.png")
    assert only(tmp_path / "s.png", gray).max() == 128
    jpeg = io.BytesIO()
    Image.radial_gradient("L").save(jpeg, "JPEG")
    (tmp_path / "s.jpg").write_bytes(jpeg.getvalue()[:1000])
    with pytest.raises(BadValueError, match="cut off"):
        only(tmp_path / "s.jpg", gray)


@pytest.mark.parametrize(
    ("source", "cause"),
    [([], "empty"), ({"x": 1}, "in a list"), ([np.ones(4)], "dict"), ([{"y": 1}], "inputs are: x")],
)
def test_bad_samples_from_python_are_refused(source, cause):
    with pytest.raises(TilewiseError, match=cause):
        list(Samples(source, X))


@pytest.mark.parametrize("kind", ["generator", ".tar.gz"])
def test_samples_can_be_read_twice_without_being_held_in_memory(tmp_path, kind):
    size, count = 2**16, 60
    source = ({"x": np.full(size, n, np.float32)} for n in range(count))
    if kind != "generator":
        source = pack(tmp_path, kind, {f"{n}.npy": npy_bytes(s["x"]) for n, s in enumerate(source)})
    tracemalloc.start()
    samples = Samples(source, [spec(shape=(size,))])
    passes = [firsts(samples), firsts(samples)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert passes == [list(range(count))] * 2
    assert peak < 10 * size * 4
