"""`--fix`: make inputs constants, and fold what follows from them."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from tilewise._errors import BadTypeError, BadValueError
from tilewise._files import AnyPath
from tilewise.frontends.onnx.loader import true_inputs
from tilewise.frontends.onnx.tensors import Array, TensorSpec
from tilewise.npu.datasets.images import ImageOptions
from tilewise.npu.datasets.sample_files import disk_file
from tilewise.npu.graph.simplifying import fold_constants

# Text is a number, numbers with commas between them, true, false, or else a file's path.
FixedValue: TypeAlias = ArrayLike | AnyPath
FixLike: TypeAlias = Mapping[str, FixedValue] | Iterable[str] | None

_MOST_SPELLED = 16


def read_fixes(given: FixLike) -> dict[str, FixedValue]:
    """From a mapping, or from the words INPUT=VALUE."""
    if isinstance(given, Mapping):
        return {str(name): value for name, value in given.items()}
    if not isinstance(given, Iterable | None):
        raise BadTypeError(f"fix is {type(given).__name__}. Give {{input name: value}}.")
    fixes: dict[str, FixedValue] = {}
    for word in map(str, [given] if isinstance(given, str) else given or ()):
        name, _, value = word.rpartition("=")
        if not (name and value):
            raise BadValueError(f"--fix {word} is not INPUT=VALUE. Write, say: --fix rate=16000")
        if name in fixes:
            raise BadValueError(f"--fix names '{name}' twice. Give it once.")
        fixes[name] = value
    return fixes


def spell_fix(name: str, value: FixedValue) -> str:
    """The word that asks for it on the command line."""
    if isinstance(value, str | os.PathLike):
        return f"{name}={os.fspath(value)}"
    numbers = np.ravel(np.asarray(value, object))
    return f"{name}={','.join(map(str, numbers)) if numbers.size <= _MOST_SPELLED else 'FILE.npy'}"


def fix_inputs(model: ir.Model, fixes: Mapping[str, FixedValue]) -> None:
    """Changes the model."""
    inputs = {str(value.name): value for value in model.graph.inputs}
    if unknown := sorted(fixes.keys() - inputs.keys()):
        names = ", ".join(str(value.name) for value in true_inputs(model))
        raise BadValueError(
            f"--fix names '{unknown[0]}', which is not an input. The model's inputs are: {names}."
        )
    for name, given in fixes.items():
        value = inputs[name]
        array = _array_of(given, TensorSpec.from_value(value))
        value.const_value, value.shape = ir.tensor(array, name=name), ir.Shape(array.shape)
        model.graph.inputs.remove(value)
        model.graph.initializers[name] = value
    if not true_inputs(model):
        raise BadValueError("--fix names every input, so nothing would be left to run.")
    fold_constants(model)


def _array_of(given: FixedValue, spec: TensorSpec) -> Array:
    """One number fills the input, and a flat list gives its elements in order."""
    origin = f"--fix {spec.name}"
    if isinstance(given, str):
        given = _numbers(given)
    if isinstance(given, str | os.PathLike):
        path = os.path.expanduser(given)  # noqa: PTH111 - Path would raise for an unknown ~user
        if not os.path.lexists(path):
            raise BadValueError(
                f"{origin}={path} is neither numbers nor a file. Give, say, 16000, 1,0,1 or x.npy."
            )
        file = disk_file(path, f"file of {origin}")
        return file.read([spec], ImageOptions(None, None))[spec.name]
    try:
        array = np.asarray(given)
    except ValueError:
        raise BadTypeError(f"{origin} has rows of different lengths. Give an array.") from None
    if spec.shape is not None and array.ndim == 0:
        array = np.full(spec.static_shape(), array)
    elif spec.shape is not None and array.ndim == 1:
        sizes = [size if isinstance(size, int) else 1 for size in spec.shape]
        array = array.reshape(sizes) if array.size == math.prod(sizes) else array
    return spec.fit(array, origin)


def _numbers(text: str) -> ArrayLike:
    """The text itself, if it is not one number or several."""
    words = re.findall(r"[^\s,\[\]()]+", text.lower().replace("true", "1").replace("false", "0"))
    try:
        numbers = [int(word) if word.lstrip("+-").isdecimal() else float(word) for word in words]
    except ValueError:
        return text
    return numbers[0] if len(numbers) == 1 else numbers
