"""Put a mix into the config of rknn-toolkit2's hybrid quantization, under the toolkit's own names.

Its first step fuses nodes, moves them past reshapes and renames tensors. A layer that computes
keeps the name of one of its nodes, with a suffix, so it is found by that.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import onnx

# What the first step writes for model.onnx, and the second reads.
HYBRID_FILES = ("model.model", "model.data", "model.quantization.cfg")
MOVES = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "exDataConvert")
NO_LAYERS = re.compile(r"\Acustom_quantize_layers: *\{\}")


def write_mix(wide_tensors: dict[str, str]) -> dict[str, Any]:
    """`wide_tensors` are those of model.onnx, with their type. Returns what was written."""
    ours, theirs = (
        onnx.load(name, load_external_data=False).graph for name in ("model.onnx", HYBRID_FILES[0])
    )
    (dtype,) = set(wide_tensors.values())
    config = Path(HYBRID_FILES[2])
    text = config.read_text(encoding="utf-8")
    known = quantized_tensors(text)
    layers = {name: dtype for name in wide_results(ours, theirs, wide_tensors) if name in known}
    line = f"custom_quantize_layers: {json.dumps(layers)}"
    text, count = NO_LAYERS.subn(lambda _: line, text)
    if not count:
        raise RuntimeError(f"{config} does not begin with an empty custom_quantize_layers.")
    config.write_text(text, encoding="utf-8")
    return {"custom_quantize_layers": layers}


def quantized_tensors(config: str) -> set[str]:
    """The keys alone are read, since the scales of every channel would take seconds.

    YAML puts a long key after a question mark, and quotes one that could be read as something else.
    """
    keys = re.findall(r"(?m)^    (?:\? (.*)|([^\s:].*):)$", config)
    names = (long or short for long, short in keys)
    return {name[1:-1].replace("''", "'") if name[0] == "'" else name for name in names}


def wide_results(ours: Any, theirs: Any, wide_tensors: dict[str, str]) -> list[str]:
    """A move is wide between a wide layer and one that reads it wide, or an output."""
    is_wide = {name: name in wide_tensors for node in ours.node for name in node.output}
    is_wide.update(
        {node.name: any(name in wide_tensors for name in node.output) for node in ours.node}
    )
    comes_wide = {value.name for value in theirs.input if value.name in wide_tensors}
    moves = []
    for node in theirs.node:
        found = None if node.op_type in MOVES else trace(node, is_wide)
        moves.append(found is None)
        if found or (found is None and node.input[0] in comes_wide):
            comes_wide.update(node.output)
    wanted, results = {value.name for value in theirs.output}, []
    for index in reversed(range(len(moves))):
        node = theirs.node[index]
        if node.output[0] in comes_wide and (not moves[index] or wanted.intersection(node.output)):
            wanted.update(node.input)
            results += reversed(node.output) if node.op_type != "exDataConvert" else []
    return results[::-1]


def trace(layer: Any, is_wide: dict[str, bool]) -> bool | None:
    for name in (layer.name, *layer.output):
        ends = [end for end, mark in enumerate(f"{name}_") if mark in "_-#/"]
        for end in reversed(ends):
            if name[:end] in is_wide:
                return is_wide[name[:end]]
    return None
