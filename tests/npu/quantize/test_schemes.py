import numpy as np
import pytest
from onnx import TensorProto
from onnxruntime.quantization.quant_utils import quantize_data

from tilewise.npu.quantize.grids import IntegerGrid
from tilewise.npu.quantize.schemes import activation_grid, round_convolution
from tilewise.targets.target import Scheme

GRID = IntegerGrid(0.02, 7, "uint8")


@pytest.mark.parametrize("symmetric", [True, False])
def test_weights_round_as_onnxruntime_rounds_them(symmetric):
    weights = np.random.default_rng(0).normal(0.3, 1, (3, 40)).astype(np.float32)
    scheme = Scheme("uint8", weights_symmetric=symmetric)
    rounded, _ = round_convolution(weights.astype(float), np.zeros(3), scheme, GRID)
    for row, got in zip(weights, rounded, strict=True):
        zero, scale, codes = quantize_data(row, TensorProto.INT8, symmetric)
        np.testing.assert_allclose(got, (codes.astype(int) - zero) * scale, atol=1e-5)


def test_per_tensor_weights_lose_a_small_channel():
    scheme = Scheme("uint8", weights_per_channel=False)
    rounded, _ = round_convolution(np.array([[1000.0], [1.0]]), np.zeros(2), scheme, GRID)
    np.testing.assert_allclose(rounded, [[1000], [0]])


def test_a_bias_saturates_at_32_bits():
    scheme = Scheme("int16", weights="int16")
    _, bias = round_convolution(np.array([[1.0]]), np.array([1e9]), scheme, GRID)
    assert bias == pytest.approx(2**31 * 0.02 / 32767)


def test_dynamic_fixed_point_has_a_power_of_two_scale():
    grid = activation_grid(Scheme("int16", symmetric=True, power_of_two=True), -1, 5)
    assert (grid.scale, grid.zero_point) == (2.0**-12, 0)


def test_float16_has_1024_values_from_1_to_2():
    assert len(activation_grid(Scheme("float16"), 1, 2).values(1, 2)) == 1025
