"""A new CPU is one file."""

from importlib.resources import files

import numpy as np
import pytest

import tilewise as tw
from tilewise._errors import BadValueError

X = np.zeros(100, np.float32)
AARCH64 = (files("tilewise.targets") / "data/aarch64.toml").read_text()
ELF_AARCH64 = 183
wave = tw.kernel(lambda x: tw.sin(x) * 2)


def x86(tmp_path, cpu="x86-64-v4", features="avx2, f16c, avx512bw", more=""):
    path = tmp_path / "server.toml"
    processor = f"triple = 'x86_64-unknown-linux-gnu'\ncpu = '{cpu}'\nfeatures = '{features}'"
    path.write_text(f"format = 1\nkind = 'cpu'\n[processor]\n{processor}\n{more}")
    return path


def exported(target, folder):
    return wave.export(X, target=target, directory=folder, name="wave")[0].read_bytes()


@pytest.mark.parametrize(
    ("text", "same_as"),
    [
        (AARCH64.replace('name = "aarch64"', ""), "aarch64"),
        ("format = 1\nlike = 'aarch64'", "aarch64"),
        # As the first release read them.
        ("format = 1\nkind = 'cpu'\nname = 'aarch64'", "aarch64"),
        ("format = 1\nkind = 'cpu'", "cpu"),
    ],
)
def test_the_code_follows_from_the_file(tmp_path, text, same_as):
    path = tmp_path / "board.toml"
    path.write_text(text)
    code = exported(path, tmp_path)
    assert same_as == "cpu" or code[18] == ELF_AARCH64
    assert code == exported(same_as, tmp_path)
    assert wave.source(X, target=path) == wave.source(X, target=same_as)


def test_tuning_comes_from_the_features_unless_the_file_has_its_own(tmp_path):
    assert "zmm" in wave.source(X, target=x86(tmp_path))
    narrow = "tuning = { vector_bytes = 32, min_copies = 1, max_copies = %d }"
    one, four = (wave.source(X, target=x86(tmp_path, more=narrow % n)) for n in (1, 4))
    assert one.count("vfmadd") < four.count("vfmadd")
    assert "ymm" in wave.source(X, target=x86(tmp_path, "x86-64-v3", "avx2"))
    assert "zmm" not in tw.kernel(lambda x: x * 2).source(X, target=x86(tmp_path, more=narrow % 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu": "cortex-a53"}, "'cortex-a53' is not a recognized processor"),
        ({"cpu": "i686", "features": ""}, "LLVM refuses"),
        ({"features": "avx3"}, "avx3' is not a recognized feature"),
        ({"cpu": "a */ b"}, "not a name"),
        ({"more": "tuning.vector_bytes = 24"}, "16, 32 or 64"),
        ({"more": "tuning.max_copies = 1"}, "above max_copies"),
        ({"more": "tuning.register_pressure = nan"}, "must be above 0"),
        ({"more": "tuning.vector_byte = 16"}, "Did you mean vector_bytes"),
    ],
)
def test_a_wrong_processor_is_refused_before_llvm_can_end_the_process(tmp_path, options, message):
    with pytest.raises(BadValueError, match=f"server.toml: .*{message}"):
        exported(x86(tmp_path, **options), tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("aarch64-unknown", "riscv64-unknown", "64-bit x86 or Arm"),
        ('kind = "cpu"', "", "CPUs only"),
    ],
)
def test_only_x86_and_arm_cpus_are_processors(tmp_path, old, new, message):
    (tmp_path / "board.toml").write_text(AARCH64.replace(old, new))
    with pytest.raises(BadValueError, match=message):
        exported(tmp_path / "board.toml", tmp_path)
