"""What a known quantizer does to single ops, beyond what a target's scheme says of all."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewise.npu.quantize.grids import IntegerGrid
from tilewise.targets.target import Scheme


@dataclass(frozen=True)
class OpRules:
    """The defaults are those of a quantizer of which nothing more is known."""

    # A narrower range, of a tensor or of a channel of weights, is lengthened upwards to this.
    least_range: float = 0.0
    # By op and type, the grids that results get whatever their range.
    fixed_grids: Mapping[tuple[str, str], IntegerGrid] = field(default_factory=dict)
    # Ops whose results have the range 0 to 1, whatever they reach.
    unit_range: tuple[str, ...] = ()
    # Ops whose results are rounded to the grid of their first input, even a constant one.
    keeps_grid: tuple[str, ...] = ()
    # If set, a pool with a longer window, or over the whole map, gets a grid of its own after all.
    longest_window: int | None = None
    # Ops whose constant operands all have the weights' type, with one scale for the tensor.
    per_tensor_weights: tuple[str, ...] = ()
    # Norms whose scale has the weights' type, and whose bias has 32 bits.
    weighted_norms: tuple[str, ...] = ()
    # Whether a Reciprocal divides 1 as its input's grid has it, which may be 0, or that grid's end.
    rounds_reciprocal_s_one: bool = False
    # Whether a MatMul of two activations reads the second in 8 bits, whatever type that has.
    narrows_second_factor: bool = False
    # Whether a Relu or a Clip after a reshape becomes a change of grid there, which may not build.
    rescales_moves: bool = False
    # Whether an infinity in calibration makes the scale infinite, so that nothing is built.
    needs_finite_values: bool = False
    # Ops whose weights are stored like activations.
    without_weights: tuple[str, ...] = ()


# From get_qnn_qdq_config and the QDQ operators of onnxruntime.quantization, in version 1.32.
_ONNXRUNTIME_QNN = OpRules(
    least_range=1e-4,
    needs_finite_values=True,
    fixed_grids={
        ("Sigmoid", "uint16"): IntegerGrid(2.0**-16, 0, "uint16"),
        ("Sigmoid", "int16"): IntegerGrid(2.0**-15, 0, "int16"),
        ("Tanh", "uint16"): IntegerGrid(2.0**-15, 2**15, "uint16"),
        ("Tanh", "int16"): IntegerGrid(2.0**-15, 0, "int16"),
    },
    unit_range=("Softmax",),
    keeps_grid=("AveragePool", "Resize", "TopK", "Gather", "GatherElements"),
    per_tensor_weights=("MatMul",),
    weighted_norms=("LayerNormalization", "InstanceNormalization", "BatchNormalization"),
    # These three are the provider's doing, and were measured in the emulator.
    rounds_reciprocal_s_one=True,
    narrows_second_factor=True,
    rescales_moves=True,
    without_weights=("LSTM", "GRU", "RNN"),
)
# Measured in its simulator.
_RKNN_TOOLKIT = OpRules(keeps_grid=("AveragePool",), longest_window=7)
_RULES = {"none": OpRules(), "onnxruntime-qnn": _ONNXRUNTIME_QNN, "rknn-toolkit2": _RKNN_TOOLKIT}


def op_rules(scheme: Scheme) -> OpRules:
    """Nothing is quantized in float16, so no rule holds there."""
    return _RULES["none" if scheme.activations == "float16" else scheme.quantizer]
