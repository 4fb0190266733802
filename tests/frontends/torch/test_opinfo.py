"""A part of `make opinfo`: PyTorch's own samples, through the back end."""

import pytest

pytest.importorskip("torch")

from tools.opinfo import check


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("atan2", "float32"),
        ("sub", "int32"),
        ("pow", "bfloat16"),
        ("nn.functional.softplus", "float64"),
        ("cumsum", "float32"),
        ("constant_pad_nd", "float32"),
        ("gather", "int32"),
        ("amax", "float32"),
        ("sum", "int32"),
        ("var_mean", "float64"),
        ("log_softmax", "bfloat16"),
        ("nn.functional.layer_norm", "float32"),
    ],
)
def test_the_samples_agree_with_eager_and_are_fused(name, dtype):
    outcome = check(name, dtype, most_samples=3)
    assert not outcome.faults
    assert outcome.fused == "wholly", outcome.left
