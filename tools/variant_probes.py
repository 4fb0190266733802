"""Small models that vary an op's attributes, rank or size, each with the `when` that it stands for.

A later variant of an op is the narrower one, as in a target file.
"""

import itertools
import json
from collections.abc import Iterator
from dataclasses import replace

from tools.op_probes import DATA_MOVEMENT, ELEMENT_WISE, Probe, between

Shape = tuple[int, ...]


def reaches(number: int) -> str:
    return f"{{ reaches = {number} }}"


def _variant(op: str, arguments: str, **when: str) -> Probe:
    return Probe(op, f"y = {op} {arguments}", when=when)


def _moving(op: str, arguments: str, **when: str) -> Probe:
    return replace(between(op, arguments), when=when)


def _shaped(probe: Probe, **shapes: Shape) -> Probe:
    return replace(probe, shapes=shapes)


def _pools(op: str) -> Iterator[Probe]:
    def pool(attributes: str, **when: str) -> Probe:
        return _variant(op, f"<{attributes}> (x)", **when)

    window = "kernel_shape = [3, 3], strides = [2, 2]"
    counted = ", count_include_pad = 1" * (op == "AveragePool")  # No other pool has it.
    yield pool(f"{window}, pads = [1, 1, 1, 1]{counted}", pads=reaches(1))
    yield pool(f"{window}, ceil_mode = 1{counted}", ceil_mode="1")
    yield pool("kernel_shape = [9, 9]", kernel_shape=reaches(9))
    yield pool("kernel_shape = [2, 2], dilations = [2, 2]", dilations=reaches(2))
    if counted:
        yield pool(f"{window}, ceil_mode = 1", count_include_pad="0", ceil_mode="1")
        for padding in ("pads = [1, 1, 1, 1]", "pads = [0, 0, 1, 1]", 'auto_pad = "SAME_UPPER"'):
            yield pool(f"{window}, {padding}", count_include_pad="0", padded="true")
    yield _shaped(pool("kernel_shape = [2], strides = [2]", rank="3"), x=(1, 8, 32))


def _resize(mode: str, rule: str, factor: float, **when: str) -> Probe:
    # PyTorch's exporter rounds down, and other exporters leave ONNX's default.
    rounding = ', nearest_mode = "floor"' * (rule == "asymmetric")
    attributes = f'<mode = "{mode}", coordinate_transformation_mode = "{rule}"{rounding}>'
    quoted = {name: f'"{word}"' for name, word in {"mode": mode, **when}.items()}
    return _variant("Resize", f"{attributes} (x, , `[1.0, 1, {factor}, {factor}]`)", **quoted)


def _resizes() -> Iterator[Probe]:
    """By mode and rule, then by mode and zoom, and last by all three."""
    modes = ("nearest", "linear")
    rules = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    zooms = {0.5: "divisor", 1.5: "fraction", 0.75: "fraction"}
    for mode, rule, multiple in itertools.product(modes, rules, (2, 3)):
        yield _resize(mode, rule, multiple, coordinate_transformation_mode=rule)
    for rule, mode, factor in itertools.product(rules, modes, zooms):
        narrower = {} if rule == rules[0] else {"coordinate_transformation_mode": rule}
        yield _resize(mode, rule, factor, zoom=zooms[factor], **narrower)
    shrunk = '<mode = "linear", antialias = 1> (x, , `[1.0, 1, 0.5, 0.5]`)'
    yield _variant("Resize", shrunk, antialias="1", zoom='["divisor", "fraction"]')


def _recurrent(op: str, gates: int, attributes: str) -> Iterator[Probe]:
    def cell(extra: str, ways: int = 1, steps: Shape = (16, 1, 32), **when: str) -> Probe:
        arguments = f"<hidden_size = 32{attributes}, {extra}> (steps, gru_w, gru_r, lstm_b)"
        weights = dict.fromkeys(("gru_w", "gru_r"), (ways, 32 * gates, 32))
        probe = _variant(op, arguments, **when)
        return _shaped(probe, steps=steps, lstm_b=(ways, 64 * gates), **weights)

    yield cell('direction = "reverse"', direction='"reverse"')
    yield cell('direction = "bidirectional"', 2, direction='"bidirectional"')
    yield cell("layout = 0", layout="{ written = true }")
    yield cell("layout = 1", steps=(1, 16, 32), layout="1")


def _along_other_axes() -> Iterator[Probe]:
    """The general probes of these ops work along the channels."""
    for op in ("Softmax", "LogSoftmax", "LpNormalization", "ArgMax", "ArgMin"):
        yield _variant(op, "<axis = -1> (x)", axis="-1")
    yield _variant("LpNormalization", "<axis = 1, p = 1> (x)", p="1")
    for op in ("ArgMax", "ArgMin"):
        yield _variant(op, "<axis = 1, select_last_index = 1> (x)", select_last_index="1")


# With a second reader of its input, a quantizer can't put a grid in the node's place.
_KEPT_CLIPS = [
    Probe(op, f"clipped = {op} {arguments} y = Add (clipped, x)", helpers=("Add",))
    for op, arguments in {"Relu": "(x)", "Clip": "(x, `0.2`, `0.6`)"}.items()
]

ATTRIBUTES = [
    *(replace(probe, when={"shared_input": "true"}) for probe in _KEPT_CLIPS),
    *_pools("AveragePool"),
    *_pools("MaxPool"),
    *_pools("LpPool"),
    *_resizes(),
    *_recurrent("LSTM", 4, ""),
    *_recurrent("GRU", 3, ", linear_before_reset = 1"),
    *_recurrent("RNN", 1, ""),
    _variant("GRU", "<hidden_size = 32> (steps, gru_w, gru_r)", linear_before_reset="0"),
    *_along_other_axes(),
    _variant("Conv", "<dilations = [2, 2]> (x, kernel, bias)", dilations=reaches(2)),
    _variant("ConvTranspose", "<dilations = [2, 2]> (x, kernel, bias)", dilations=reaches(2)),
    _shaped(
        _variant("ConvTranspose", "<group = 2, strides = [2, 2]> (x, kernel)", group=reaches(2)),
        kernel=(8, 4, 3, 3),
    ),
    _variant("CumSum", "<exclusive = 1> (x, `3`)", exclusive="1"),
    _variant("CumSum", "<reverse = 1> (x, `3`)", reverse="1"),
    Probe("TopK", "y, places = TopK <largest = 0> (x, `[4]`)", when={"largest": "0"}),
    _variant("GridSample", '<mode = "nearest"> (x, grid)', mode='"nearest"'),
    _variant("GridSample", '<mode = "bicubic"> (x, grid)', mode='["bicubic", "cubic"]'),
    _moving("DepthToSpace", '<blocksize = 2, mode = "CRD"> (t)', mode='"CRD"'),
    _moving("Pad", '<mode = "wrap"> (t, `[0, 0, 1, 1, 0, 0, 1, 1]`)', mode='"wrap"'),
]


def _large_transposes() -> Iterator[Probe]:
    """Rockchip's choice also turns on the sizes' factors, so each band has several shapes."""
    bands = {
        4096: ((1, 8, 90, 90), (1, 64, 80, 80), (1, 3, 224, 224)),
        65536: ((1, 8, 256, 320), (1, 3, 256, 256), (1, 16, 270, 250)),
    }
    for order in list(itertools.permutations((1, 2, 3)))[1:]:
        perm = [0, *order]
        for area, shapes in bands.items():
            when = {"perm": f"{{ equals = {perm} }}", "area": reaches(area)}
            probe = _moving("Transpose", f"<perm = {perm}> (t)", **when)
            yield from (_shaped(probe, x=shape) for shape in shapes)


def _large_maps() -> Iterator[Probe]:
    large = {"area": reaches(65536)}
    for probe in (
        _variant("Softmax", "<axis = 1> (x)", **large),
        _variant("GlobalAveragePool", "(x)", **large),
        _variant("GlobalMaxPool", "(x)", **large),
        _variant("InstanceNormalization", "(x, scale, bias)", **large),
        _moving("DepthToSpace", "<blocksize = 2> (t)", **large),
        _moving("SpaceToDepth", "<blocksize = 2> (t)", **large),
    ):
        yield _shaped(probe, x=(1, 8, 256, 320))


SIZES = [*_large_transposes(), *_large_maps()]


def _of_rank(rank: int) -> Iterator[Probe]:
    lead, spatial = (1, *[2] * (rank - 4)), rank - 2
    ones, twos, zeros = [1] * spatial, [2] * spatial, [0] * (rank - 1)
    # Broadcast operands have their channels third from last, and a layer has them second.
    channels_late = (*lead, 8, 4, 4)
    any_rank = ("Flatten", "Squeeze", "Split", "Concat", "Identity")
    for probe in (
        *(probe for probe in ELEMENT_WISE if probe.op not in ("Relu", "Clip")),
        *_KEPT_CLIPS,
        *(probe for probe in DATA_MOVEMENT if probe.op in any_rank),
        between("Unsqueeze", "(t, `[0]`)"),
        between("Reshape", f"(t, `{[*lead, 4, 8, 4]}`)"),
        between("Slice", "(t, `[1]`, `[3]`, `[-2]`)"),
        between("Pad", f"(t, `{[*zeros, 1, *zeros, 1]}`)"),
        between("Tile", f"(t, `{[1] * (rank - 1) + [2]}`)"),
        between("Gather", "<axis = -3> (t, `[3, 1]`)"),
    ):
        shape = channels_late[1:] if probe.op == "Unsqueeze" else channels_late
        yield _shaped(probe, **dict.fromkeys(("x", "x2", "tensor", "mask"), shape))
    # As a map is cut into windows. Between two activations, six axes hang Rockchip's optimizer.
    windows = [2, 4, 4, 4, 4, 4] if rank == 6 else [1, 8, 4, 4, 16]
    yield Probe(
        "Transpose",
        f"t = Sigmoid (x) cut = Reshape (t, `{windows}`) "
        f"moved = Transpose <perm = {[0, 1, 2, 4, 3, 5][:rank]}> (cut) "
        "joined = Reshape (moved, `[1, 8, 16, 16]`) y = Tanh (joined)",
        helpers=("Reshape",),
    )
    yield _shaped(between("Expand", f"(t, `{list(channels_late)}`)"), x=(*lead, 8, 1, 4))
    reductions = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2")
    for op, arguments in {
        **dict.fromkeys(("Softmax", "LogSoftmax", "LpNormalization"), "<axis = -1> (x)"),
        **dict.fromkeys(("ArgMax", "ArgMin"), "<axis = 1> (x)"),
        **dict.fromkeys(reductions, "(x, `[1]`)"),
        **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), f"<kernel_shape = {twos}> (x)"),
        **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), "(x)"),
        **dict.fromkeys(("Conv", "ConvTranspose"), f"<strides = {ones}> (x, kernel, bias)"),
        "BatchNormalization": "(x, scale, bias, mean, variance)",
        "InstanceNormalization": "(x, scale, bias)",
        "LayerNormalization": "<axis = -1, epsilon = 0.00001> (x, vector, offsets)",
        "MatMul": "(x, x2)",
        "CumSum": f"(x, `{rank - 1}`)",
        "Resize": f'<mode = "nearest"> (x, , `{[1.0, 1, *twos]}`)',
    }.items():
        shape = (1, 8, *[4] * spatial)
        sizes = {"kernel": (8, 8, *twos), "vector": (4,), "offsets": (4,)}
        yield _shaped(_variant(op, arguments), x=shape, x2=shape, **sizes)
    yield _shaped(Probe("TopK", "y, places = TopK (x, `[2]`)"), x=channels_late)


def _ranked(probe: Probe, rank: int) -> Probe:
    """The ops around it have limits on their rank too, which must not count against it."""
    helpers = tuple(op for op in (*probe.helpers, "Sigmoid", "Tanh") if op != probe.op)
    when = {**probe.limits, "rank": reaches(rank)}
    return replace(probe, limits={}, note="", helpers=helpers, when=when)


RANKS = [_ranked(probe, rank) for rank in (5, 6) for probe in _of_rank(rank)]


def _recurrent_spellings(op: str, gates: int, attributes: str) -> Iterator[Probe]:
    def cell(extra: str, inputs: str = "", **when: str) -> Probe:
        arguments = f"<hidden_size = 32{attributes}{extra}> (steps, gru_w, gru_r, lstm_b{inputs})"
        weights = dict.fromkeys(("gru_w", "gru_r"), (1, 32 * gates, 32))
        probe = _variant(op, arguments, **when)
        return _shaped(probe, steps=(16, 1, 32), lstm_b=(1, 64 * gates), **weights)

    written, functions = "{ written = true }", ["Sigmoid", *["Relu"] * (gates - 2)]
    yield cell("", ", lengths", has_sequence_lens="true")
    yield cell(", clip = 0.3", clip=written)
    probe = cell(f", activations = {json.dumps(functions)}", activations=written)
    yield _shaped(probe, **{**probe.shapes, "steps": (1, 1, 32)})  # A Relu's state would grow.
    if op == "LSTM":
        yield cell("", ", , hidden, cell, peepholes", has_P="true")
        yield cell(", input_forget = 1", input_forget="1")


def _transposed(attributes: str, **when: str) -> Probe:
    return _variant("ConvTranspose", f"<strides = [2, 2], {attributes}> (x, kernel)", **when)


def _beside_others() -> Iterator[Probe]:
    for order in (
        "cut = Reshape (t, `[1, 2, 4, 256]`) moved = Transpose <perm = [0, 2, 1, 3]> (cut) "
        "y = Reshape (moved, `[1, 8, 16, 16]`)",
        "first, second = Split <axis = 1> (t, `[2, 6]`) y = Concat <axis = 1> (second, first)",
    ):
        yield Probe(
            "Conv",
            f"t = Conv <group = 2> (x, kernel) {order}",
            when={"grouping": '["groups", "depthwise"]', "reordered": "true"},
            shapes={"kernel": (8, 4, 1, 1)},
        )
    yield Probe(
        "Split",
        "t = Conv (x, kernel) first, second = Split <axis = 1> (t, `[16, 16]`) "
        "y = AveragePool <kernel_shape = [3, 3]> (second)",
        when={"channels": str(list(range(14, 33))), "depthwise_part": reaches(13)},
        helpers=("AveragePool",),
        shapes={"kernel": (32, 8, 1, 1)},
    )
    for (rows, columns), sizes in {
        (12, 16): {"rows": "[9, 10, 11, 12]"},
        (20, 8): {"rows": reaches(9), "columns": str(list(range(1, 9)))},
    }.items():
        yield Probe(
            "Sigmoid",
            "signed = Sub (kernel, `0.5`) t = Conv (x, signed) s = Sigmoid (t) y = Mul (t, s)",
            when={"gates_a_conv": "true", **sizes},
            shapes={"x": (1, 8, rows, columns), "kernel": (32, 8, 1, 1)},
        )


def _on_small_maps() -> Iterator[Probe]:
    window = "<kernel_shape = [5, 5], pads = [2, 2, 2, 2]> (x)"
    for probe in (
        _variant("MaxPool", window, outgrows='"some"'),
        _variant("AveragePool", window, outgrows='["some", "all"]', count_include_pad="0"),
    ):
        yield _shaped(probe, x=(1, 24, 4, 4))


def _strided_slices() -> Iterator[Probe]:
    for axis in (1, 2, 3):
        yield _moving("Slice", f"(t, `[0]`, `[99]`, `[{axis}]`, `[2]`)", steps=reaches(2))
    for axis in (1, 2):  # Some chips can reverse the last axis, and others can't.
        yield _moving("Slice", f"(t, `[-1]`, `[-99]`, `[{axis}]`, `[-1]`)", steps="-1")


# A compiler may build these and get them wrong, so their results are compared too.
COMPARED = [
    _transposed('auto_pad = "SAME_UPPER"', same_padding="true"),
    _transposed("output_shape = [32, 32]", output_shape="{ written = true }"),
    # Its channels differ in size, as they must for a mix-up of their scales to show.
    Probe(
        "ConvTranspose",
        "square = Mul (slope, slope) uneven = Mul (kernel, square) "
        "y = ConvTranspose <group = 2> (x, uneven)",
        when={"grouping": '"groups"'},
        shapes={"kernel": (8, 4, 3, 3), "slope": (4, 1, 1)},
    ),
    _variant(
        "AveragePool",
        "<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, count_include_pad = 1> (x)",
        overhangs="true",
    ),
    _moving("Pad", "(t, `[1, 1]`, , `[3]`)", has_axes="true"),
    _moving("Pad", "(t, `[0, 0, 1, 1, 0, 0, 1, 1]`, `0.0`)", has_constant_value="true"),
    _moving("Pad", "(t, `[0, 0, -1, 1, 0, 0, 1, 1]`, `0.0`)", crops="true"),
    *(
        _moving(
            "Gather",
            f"<axis = {axis}> (t, `[0, 5, 2]`)",
            axis="[-1, -2]",
            rank=reaches(4),
            picks=reaches(2),
        )
        for axis in (2, 3)
    ),
    *_recurrent_spellings("LSTM", 4, ""),
    *_recurrent_spellings("GRU", 3, ", linear_before_reset = 1"),
    *_beside_others(),
    *_on_small_maps(),
    *_strided_slices(),
    _shaped(
        _moving("Pad", "(t, `[0, 0, 8, 0, 0, 8]`, `0.0`)", rank="3", channels="1"), x=(1, 1, 512)
    ),
    _moving(
        "Pad", "(t, `[0, 0, 1, 1, 0, 0, 1, 1]`)", mode='"constant"', has_constant_value="false"
    ),
]

# Rockchip's optimizer loops for ever on this, before anything is quantized.
HANGING = Probe(
    "Reshape",
    "t = Sigmoid (x) lifted = Reshape (t, `[1, 8, 1, 1]`) y = Conv (lifted, kernel)",
    when={"column_for_a_conv": "true"},
    shapes={"x": (1, 8, 1), "kernel": (8, 8, 1, 1)},
)
