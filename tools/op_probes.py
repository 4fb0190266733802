"""The small models by which op support is measured, in ONNX's text syntax."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
from numpy.typing import NDArray

from tilewise.frontends.onnx.loader import annotate, load_model

MAP = (1, 8, 16, 16)
OPSET = 19

# A probe's body may use any of these names. Inputs lie in 0.1..0.9, inside most ops' domains.
INPUTS: dict[str, tuple[str, tuple[int, ...]]] = {
    "x": ("float32", MAP),
    "x2": ("float32", MAP),
    "seq": ("float32", (1, 16, 32)),
    "steps": ("float32", (16, 1, 32)),
    "row": ("float32", (1, 32)),
    "grid": ("float32", (1, 16, 16, 2)),
    "mask": ("bool", MAP),
    "ids": ("int64", (1, 8)),
    "long": ("int64", MAP),
    "whole": ("int32", MAP),
    "long2": ("int64", MAP),
    "whole2": ("int32", MAP),
    **{dtype: (dtype, MAP) for dtype in ("uint8", "int8", "int16")},
    "column": ("float32", (1, 8, 1, 1)),
}
WEIGHTS: dict[str, tuple[int, ...]] = {
    "tensor": MAP,
    "kernel": (8, 8, 3, 3),
    "scale": (8,),
    "bias": (8,),
    "mean": (8,),
    "variance": (8,),
    "offsets": (32,),
    "lstm_b": (1, 256),
    "peepholes": (1, 96),
    "hidden": (1, 1, 32),
    "cell": (1, 1, 32),
    "slope": (8, 1, 1),
    "matrix": (32, 32),
    "vector": (32,),
    "lstm_w": (1, 128, 32),
    "lstm_r": (1, 128, 32),
    "gru_w": (1, 96, 32),
    "gru_r": (1, 96, 32),
}
# ONNX Runtime quantizes these only after a quantized op, so at a model's input they stay in float.
_FOLLOWERS = ("AveragePool", "MaxPool", "Resize", "TopK", "GatherElements", "Where", "Relu", "Clip")


@dataclass(frozen=True)
class Probe:
    """A model that computes y. With `limits` or `when` (TOML by name), it is that case of the op.

    `helpers` are the other ops in it that may land on the CPU without counting against it, and
    `operands` is the integer type that it computes on, if any. `shapes` replaces the usual shapes
    of inputs and weights.
    """

    op: str
    body: str
    limits: dict[str, str] = field(default_factory=dict)
    opset: int = OPSET
    helpers: tuple[str, ...] = ()
    note: str = ""
    operands: str = ""
    when: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @cached_property
    def node(self) -> ir.Node:
        """The one that it is about, with its shapes."""
        graph = annotate(load_model(self.build()[0])).graph
        return [node for node in graph if node.op_type == self.op][-1]

    def build(self) -> tuple[onnx.ModelProto, dict[str, NDArray[Any]]]:
        """The model, and one sample for it."""
        random = np.random.default_rng(0)
        # The probe of a pattern has an op's name, but not its node.
        follows = self.op in _FOLLOWERS and f"= {self.op} " in self.body
        body, constants = _lift_literals(_fed(self.body) if follows else self.body)
        header = f'<ir_version: 9, opset_import: ["": {self.opset}]>'
        model = onnx.parser.parse_model(f"{header} probe () => () {{ {body} }}")
        graph = model.graph
        used = {name for node in graph.node for name in node.input}
        for name in sorted(used & WEIGHTS.keys()):
            shape = self.shapes.get(name, WEIGHTS[name])
            constants[name] = random.uniform(0.1, 0.9, shape).astype(np.float32)
        if "lengths" in used:
            constants["lengths"] = np.array([8], np.int32)
        if "zero" in used:
            constants["zero"] = np.zeros((), np.int8)
        graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in constants.items())
        sample = {}
        for name in sorted(used & INPUTS.keys()):
            dtype, shape = INPUTS[name][0], self.shapes.get(name, INPUTS[name][1])
            values = random.uniform(0.1, 0.9, shape)
            sample[name] = (values if dtype == "float32" else values * 2).astype(dtype)
            element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            graph.input.append(onnx.helper.make_tensor_value_info(name, element, shape))
        inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True)
        graph.output.extend(value for value in inferred.graph.value_info if value.name == "y")
        return model, sample


def _fed(body: str) -> str:
    """With a Sigmoid after each float input."""
    for name in ("x", "x2", "row"):
        body, count = re.subn(rf"\b{name}\b", f"fed_{name}", body)
        body = f"fed_{name} = Sigmoid ({name}) {body}" if count else body
    return body


def _lift_literals(body: str) -> tuple[str, dict[str, NDArray[Any]]]:
    """Turn each `literal` in backquotes into a named constant: float32 if it has a point."""
    constants: dict[str, NDArray[Any]] = {}

    def lift(found: re.Match[str]) -> str:
        text = found[1]
        numbers = np.array(text.strip("[]").split(","), np.float32 if "." in text else np.int64)
        name = f"constant{len(constants)}"
        constants[name] = numbers if text.startswith("[") else numbers.reshape(())
        return name

    return re.sub(r"`([^`]*)`", lift, body), constants


def _each(ops: str, arguments: str) -> list[Probe]:
    return [Probe(op, f"y = {op} {arguments}") for op in ops.split()]


def _case(op: str, arguments: str, **limits: str) -> Probe:
    return Probe(op, f"y = {op} {arguments}", limits)


def _logic(op: str, arguments: str) -> Probe:
    """Between comparisons and a Where, since a model's own inputs and outputs are seldom bool."""
    tests = "above = Greater (x, x2) below = Less (x, tensor)"
    body = f"{tests} chosen = {op} {arguments} y = Where (chosen, x, x2)"
    return Probe(op, body, helpers=("Greater", "Less", "Where"))


CONSTANT = "{ constant = true }"
VARIES = "{ varies = true }"
NO_BATCH = {"new_batch": "false"}
SCALAR = "{ constant = true, scalar = true }"

ELEMENT_WISE = [
    *_each("Abs Neg Sign Ceil Floor Round Reciprocal Sqrt Exp Log Erf IsNaN IsInf", "(x)"),
    *_each("Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Atanh", "(x)"),
    Probe("Acosh", "shifted = Add (x, `1.0`) y = Acosh (shifted)"),
    *_each("LeakyRelu Elu Selu Celu ThresholdedRelu Shrink Mish", "(x)"),
    *_each("Sigmoid HardSigmoid HardSwish Softplus Softsign", "(x)"),
    Probe("Gelu", "y = Gelu (x)", opset=20),
    _case("Relu", "(x)"),
    _case("Clip", "(x, `0.2`, `0.6`)"),
    _case("PRelu", "(x, slope)"),
    *_each("Add Sub Mul Sum Mean Equal Greater GreaterOrEqual Less LessOrEqual", "(x, x2)"),
    *_each("Max Min", "(x, `0.5`)"),
    *_each("Max Min", "(x, slope)"),
    *(
        _case(op, arguments, data_1='{ shape_of = "data_0" }')
        for op in ("Max", "Min")
        for arguments in ("(x, x2)", "(x, tensor)")
    ),
    *(_case(op, "(x, column)", data_0=VARIES, data_1=VARIES) for op in ("Max", "Min")),
    _case("Div", "(x, x2)"),
    _case("Div", "(`1.5`, x)", A=CONSTANT),
    _case("Div", "(x, `1.5`)", B=CONSTANT),
    _case("Mod", "<fmod = 1> (x, `0.3`)"),
    _case("Pow", "(x, x2)"),
    _case("Pow", "(x, `1.7`)", Y=SCALAR),
    *(
        _case("Pow", f"(x, `{power}`)", Y=f"{{ constant = true, one_of = {list(powers)} }}")
        for powers in ((0.5,), (1.0, 2.0, 3.0))
        for power in powers
    ),
    _logic("Not", "(above)"),
    *(_logic(op, "(above, below)") for op in ("And", "Or", "Xor")),
    _case("Where", "(mask, x, x2)"),
    Probe("Where", "above = Greater (x, x2) y = Where (above, x, x2)", helpers=("Greater",)),
    Probe("Cast", "real = Cast <to = 1> (mask) y = Mul (real, x)"),
    _case("Cast", "<to = 7> (x)", to='["int32", "int64"]'),
    Probe(
        "Cast", "t = Cast <to = 9> (x) y = Where (t, x, x2)", {"to": '"bool"'}, helpers=("Where",)
    ),
]

LAYERS = [
    _case("Conv", "<pads = [1, 1, 1, 1]> (x, kernel, bias)"),
    _case("ConvTranspose", "<strides = [2, 2]> (x, kernel, bias)"),
    _case("MatMul", "(seq, matrix)"),
    _case("Gemm", "(row, matrix, vector)"),
    *_each("MaxPool AveragePool", "<kernel_shape = [2, 2], strides = [2, 2]> (x)"),
    *_each("GlobalAveragePool GlobalMaxPool", "(x)"),
    _case("BatchNormalization", "(x, scale, bias, mean, variance)"),
    _case("InstanceNormalization", "(x, scale, bias)"),
    _case("LayerNormalization", "<axis = -1, epsilon = 0.00001> (seq, vector, offsets)"),
    Probe(
        "LayerNormalization",
        "t = MatMul (seq, matrix) "
        "y = LayerNormalization <axis = -1, epsilon = 0.1> (t, vector, offsets)",
        {"Scale": "{ weight = true }"},
    ),
    Probe("RMSNormalization", "y = RMSNormalization (seq, vector)", opset=23),
    _case("LRN", "<size = 3> (x)"),
    *_each("Softmax LogSoftmax LpNormalization", "<axis = 1> (x)"),
    *_each("ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd ReduceL2", "(x, `[1]`)"),
    *_each("ArgMax ArgMin", "<axis = 1> (x)"),
    Probe("TopK", "y, places = TopK (x, `[4]`)"),
    _case("CumSum", "(x, `3`)"),
    _case("LSTM", "<hidden_size = 32> (steps, lstm_w, lstm_r, lstm_b, , hidden, cell)"),
    _case("GRU", "<hidden_size = 32, linear_before_reset = 1> (steps, gru_w, gru_r)"),
    Probe(
        "RNN",
        "y = RNN <hidden_size = 32> (steps, gru_w, gru_r)",
        shapes=dict.fromkeys(("gru_w", "gru_r"), (1, 32, 32)),
    ),
    Probe("STFT", "y = STFT (seq, `16`, vector, `32`)", shapes={"seq": (1, 256, 1)}),
    Probe("DFT", "y = DFT <axis = 1> (seq)", shapes={"seq": (1, 64, 1)}),
    _case("LpPool", "<kernel_shape = [2, 2], strides = [2, 2]> (x)"),
    _case("GridSample", "(x, grid)"),
    _case("Resize", '<mode = "nearest"> (x, , `[1.0, 1, 2, 2]`)'),
    _case("Resize", '<mode = "linear"> (x, , `[1.0, 1, 2, 2]`)', mode='"linear"'),
    _case("Resize", '<mode = "cubic"> (x, , `[1.0, 1, 2, 2]`)', mode='"cubic"'),
]


def between(op: str, arguments: str, **limits: str) -> Probe:
    """Between two other ops: at a model's edge, moving data is the runtime's work."""
    return Probe(op, f"t = Sigmoid (x) moved = {op} {arguments} y = Tanh (moved)", limits)


DATA_MOVEMENT = [
    between("Identity", "(t)"),
    between("Dropout", "(t)"),
    replace(between("Reshape", "(t, `[1, 16, 8, 16]`)"), note="measured on one shape only"),
    between("Flatten", "(t)"),
    between("Squeeze", "(t, `[0]`)"),
    Probe("Unsqueeze", "t = Sigmoid (seq) moved = Unsqueeze (t, `[2]`) y = Tanh (moved)"),
    between("Transpose", "<perm = [0, 2, 3, 1]> (t)"),
    between("Concat", "<axis = 1> (t, x2)"),
    Probe("Split", "a, b = Split <axis = 1, num_outputs = 2> (x) y = Mul (a, b)"),
    between("Slice", "(t, `[2]`, `[10]`, `[2]`)"),
    between("Pad", "(t, `[0, 0, 1, 1, 0, 0, 1, 1]`)"),
    between("Pad", '<mode = "reflect"> (t, `[0, 0, 1, 1, 0, 0, 1, 1]`)', mode='"reflect"'),
    between("Pad", '<mode = "edge"> (t, `[0, 0, 1, 1, 0, 0, 1, 1]`)', mode='"edge"'),
    between("Tile", "(t, `[1, 2, 1, 1]`)"),
    between("Expand", "(t, `[2, 8, 16, 16]`)"),
    *(
        Probe("Expand", f"t = Sigmoid (column) wide = Expand (t, `[1, 8, 16, 16]`) {end}", NO_BATCH)
        for end in ("y = Mul (wide, x)", "y = Tanh (wide)")
    ),
    between("DepthToSpace", "<blocksize = 2> (t)"),
    between("SpaceToDepth", "<blocksize = 2> (t)"),
    _case("Gather", "(matrix, ids)"),
    Probe("Gather", "t = Mul (x, `30.0`) places = Cast <to = 7> (t) y = Gather (vector, places)"),
    between("Gather", "<axis = 1> (t, `[3, 1]`)", indices=CONSTANT),
    between("Gather", "<axis = 1> (t, `3`)", indices=SCALAR),
    _case("GatherElements", "<axis = 1> (row, ids)"),
]


def _branch(name: str, op: str) -> str:
    return f"{name} = {name} () => (float[1, 8, 16, 16] {name}_y) {{ {name}_y = {op} (x) }}"


def _rounded(source: str, result: str) -> str:
    quantize = f"{result}_codes = QuantizeLinear ({source}, `0.01`, zero)"
    return f"{quantize} {result} = DequantizeLinear ({result}_codes, `0.01`, zero)"


OTHERS = [
    *(
        Probe(op, f"{_rounded('x', 'a')} b = Sigmoid (a) {_rounded('b', 'y')}")
        for op in ("QuantizeLinear", "DequantizeLinear")
    ),
    Probe(
        "If",
        "level = ReduceMean <keepdims = 0> (x) low = Less (level, `0.5`) y = If (low) "
        f"<{_branch('then_branch', 'Tanh')}, {_branch('else_branch', 'Relu')}>",
        helpers=("ReduceMean", "Less"),
    ),
    *(
        Probe(op, f"noise = {op} (x) y = Add (x, noise)")
        for op in ("RandomNormalLike", "RandomUniformLike")
    ),
    *(
        Probe(op, f"noise = {op} <shape = [1, 8, 16, 16]> () y = Add (x, noise)")
        for op in ("RandomNormal", "RandomUniform")
    ),
]


def _on_integers(name: str) -> Iterator[Probe]:
    """Each ends in floats, since Rockchip's quantizer crashes on a model that has none."""
    dtype = INPUTS[name][0]
    cases = {
        **dict.fromkeys(("Add", "Sub", "Mul", "Max", "Min"), "(N, N2)"),
        **dict.fromkeys(("Div", "Mod"), "(N, three)"),
        **dict.fromkeys(("Abs", "Neg", "Sign"), "(N)"),
        **dict.fromkeys(("Equal", "Greater", "Less"), "(N, N2)"),
        "Clip": "(N, , three)",
        "Where": "(mask, N, N2)",
        "ReduceSum": "(N, `[1]`)",
        "CumSum": "(N, `3`)",
        "Concat": "<axis = 1> (N, N2)",
        "Slice": "(N, `[2]`, `[10]`, `[2]`)",
        "Transpose": "<perm = [0, 2, 3, 1]> (N)",
    }
    three = f"three = Cast <to = {6 if dtype == 'int32' else 7}> (`3`) "
    end = "real = Cast <to = 1> (t) y = Tanh (real)"
    for op, arguments in cases.items():
        body = f"{three * ('three' in arguments)}t = {op} {arguments.replace('N', name)} {end}"
        yield Probe(op, body, helpers=("Cast",), operands=dtype)
    yield Probe("Cast", f"real = Cast <to = 1> ({name}) y = Mul (real, x)", operands=dtype)


# As a camera's pixels or a microphone's samples enter a model.
CASTS = [
    Probe("Cast", f"real = Cast <to = 1> ({dtype}) y = Conv (real, kernel)", operands=dtype)
    for dtype in ("uint8", "int8", "int16")
]
INTEGER_PROBES = [*_on_integers("whole"), *_on_integers("long"), *CASTS]

# A probe with limits comes after its op's general one, as facts do in a target file.
OP_PROBES = [*ELEMENT_WISE, *LAYERS, *DATA_MOVEMENT, *OTHERS]
