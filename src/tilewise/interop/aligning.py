"""Calls on labelled arrays: pandas or xarray aligns, and labels the results."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise.frontends.python.traced_function import TracedFunction, restrict
from tilewise.interop.foreign import as_array, check_has_no_unit, has_one_dtype
from tilewise.interop.labels import PANDAS_TYPES, XARRAY_TYPES, is_instance
from tilewise.ir.dtypes import FLOAT32, HALVES
from tilewise.ir.shapes import broadcasts_to
from tilewise.runtime.arguments import as_example, is_python_scalar
from tilewise.runtime.graph_kernel import GraphKernel, kernel_of, traced_function_of

# From unlabelled arrays to a tuple of them.
_Plain: TypeAlias = Callable[..., tuple[Any, ...]]

_HIDING_NAN = {
    *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "where", "pow"),
    *("isnan", "isinf", "isfinite", "logical_and", "logical_or", "logical_xor", "logical_not"),
    *("hypot", "copysign", "xlogy"),
}


def is_labelled(value: Any) -> bool:
    return _is_pandas(value) or _is_xarray(value)


def _is_pandas(value: Any) -> bool:
    return is_instance(value, "pandas", *PANDAS_TYPES)


def _is_xarray(value: Any) -> bool:
    return is_instance(value, "xarray", *XARRAY_TYPES)


def call_aligned(kernel: GraphKernel, arguments: Sequence[Any], out: tuple[Any, ...] | None) -> Any:
    """Each result is aligned over the arguments that it depends on, as if computed op by op."""
    if out is not None:
        raise UnsupportedError(
            "out= can't be used with labelled arguments, since aligning decides the result's "
            "shape. Use the returned result."
        )
    if any(map(_is_pandas, arguments)) and any(map(_is_xarray, arguments)):
        raise BadTypeError(
            "The call mixes pandas and xarray, which align by different rules. Convert with "
            ".to_xarray() or .to_pandas()."
        )
    examples = list(map(example_of, arguments))
    traced_function = traced_function_of(kernel, examples)
    if traced_function.updates:
        raise UnsupportedError(
            "A kernel can't both align its arguments and update them in place. Return the new "
            "values, or pass the .values."
        )
    traced_function.require_elementwise("labels=True", "Pass the .values, or reduce the result.")
    _check_missing_labels(traced_function, arguments)
    groups: dict[tuple[int, ...], list[int]] = {}
    for output in range(len(traced_function.graph.outputs)):
        groups.setdefault(traced_function.shaping_inputs(output), []).append(output)

    def plain(places: Sequence[int], outputs: tuple[int, ...], *arrays: Any) -> Any:
        given = dict(zip(places, arrays, strict=True))
        values = [given.get(place, example) for place, example in enumerate(examples)]
        part, inputs = restrict(traced_function_of(kernel, list(map(as_example, values))), outputs)
        if not given.keys() >= set(inputs):
            raise UnsupportedError(
                "The kernel reads other arguments for some dtypes than for others, so they can't "
                "be aligned ahead. Convert the columns or variables to one dtype."
            )
        return kernel_of(part)(*(values[place] for place in inputs))

    results: dict[int, Any] = {}
    for places, outputs in groups.items():
        own, function = (
            [arguments[place] for place in places],
            partial(plain, places, tuple(outputs)),
        )
        if any(map(_is_xarray, own)):
            computed = _apply_xarray(function, own, len(outputs))
        else:
            computed = _apply_pandas(function, own) if any(map(_is_pandas, own)) else function(*own)
        results.update(zip(outputs, computed, strict=True))
    ordered = tuple(results[output] for output in range(len(results)))
    return ordered if traced_function.returns_tuple else ordered[0]


def _check_missing_labels(traced_function: TracedFunction, arguments: Sequence[Any]) -> None:
    """Refuse missing labels if an op would hide their NaN.

    pandas puts NaN in where two operands meet. We put it in at the start, so it must get that far.
    """
    hiding = sorted({node.op for node in traced_function.graph.nodes} & _HIDING_NAN)
    given = {place: value for place, value in enumerate(arguments) if _is_pandas(value)}
    aligned = _align(given) if hiding else {}
    if any(new.shape != given[place].shape for place, new in aligned.items()):
        raise UnsupportedError(
            f"An argument lacks labels that another has, and {hiding[0]} would hide the NaN that "
            "pandas puts there. Align them first, or drop strict= and precision=."
        )


def example_of(value: Any) -> Any:
    """Something of the dtype of a value's first column or variable."""
    if is_instance(value, "xarray", "Dataset"):
        return next(map(example_of, value.data_vars.values()), np.empty(0))
    if is_instance(value, "pandas", "DataFrame"):
        return example_of(value.iloc[:, 0]) if value.shape[1] else np.empty(0)
    return _values(value.iloc[:0]) if _is_pandas(value) else as_example(value)


def _apply_xarray(function: _Plain, arguments: Sequence[Any], count: int) -> Sequence[Any]:
    xarray = sys.modules["xarray"]
    # The options of xarray's own arithmetic.
    options = xarray.get_options()
    try:
        results = xarray.apply_ufunc(
            function if count > 1 else lambda *arrays: function(*arrays)[0],
            *arguments,
            output_core_dims=[()] * count,
            join=options["arithmetic_join"],
            dataset_join=options["arithmetic_join"],
            dataset_fill_value=np.nan,
            keep_attrs="drop_conflicts" if options["keep_attrs"] else "drop",
            dask="allowed",
        )
    except ValueError as error:
        raise BadValueError(str(error)) from error
    return results if count > 1 else [results]


def _apply_pandas(function: _Plain, arguments: Sequence[Any]) -> Sequence[Any]:
    pandas = sys.modules["pandas"]
    labelled = _align(
        {place: argument for place, argument in enumerate(arguments) if _is_pandas(argument)}
    )
    model = next(iter(labelled.values()))
    values = [labelled.get(place, argument) for place, argument in enumerate(arguments)]
    if model.ndim == 1:
        names = [series.name for series in labelled.values()]
        name = names[0] if all(name is names[0] or name == names[0] for name in names) else None
        results = function(*(_spread(value, model.shape) for value in values))
        return [
            pandas.Series(_column(result), model.index, name=name, copy=False) for result in results
        ]

    frames = [frame for frame in labelled.values() if frame.ndim == 2]
    spread = [
        value if _is_pandas(value) and value.ndim == 2 else _spread(value, model.shape)
        for value in values
    ]
    if all(map(has_one_dtype, frames)):
        results = function(*(value.to_numpy() if _is_pandas(value) else value for value in spread))
        if not any(map(np.ma.isMaskedArray, results)):
            return [pandas.DataFrame(result, *model.axes, copy=False) for result in results]
    columns = [
        function(*(_take_column(value, number, model.shape) for value in spread))
        for number in range(model.shape[1])
    ]
    return [
        pandas.DataFrame(dict(enumerate(map(_column, result))), model.index).set_axis(
            model.columns, axis=1
        )
        for result in zip(*columns, strict=True)
    ]


def _align(labelled: dict[int, Any]) -> dict[int, Any]:
    """Align the values, frames first. As in pandas, a Series lies along a frame's columns."""
    aligned: dict[int, Any] = {}
    for place, new in sorted(labelled.items(), key=lambda pair: -pair[1].ndim):
        pairs = {
            earlier: old.align(new, axis=1 if old.ndim > new.ndim else None)
            for earlier, old in aligned.items()
        }
        aligned = {earlier: pair[0] for earlier, pair in pairs.items()}
        aligned[place] = next((pair[1] for pair in pairs.values()), new)
    return aligned


def _spread(value: Any, shape: tuple[int, ...]) -> Any:
    """An argument as an array that broadcasts to the labelled shape, and adds nothing to it."""
    if is_python_scalar(value):
        return value
    is_masked = np.ma.isMaskedArray(value)
    array = _values(value) if _is_pandas(value) else value if is_masked else as_array(value)
    if not broadcasts_to(array.shape, shape):
        raise BadValueError(
            f"An argument of the shape {array.shape} has no labels, and doesn't fit the aligned "
            f"shape {shape}. Give it an index too."
        )
    return array


def _take_column(value: Any, number: int, shape: tuple[int, ...]) -> Any:
    if _is_pandas(value):
        return _values(value.iloc[:, number])
    if np.ndim(value) == 0:
        return value
    at = number if value.shape[-1] == shape[-1] else 0
    return value[at : at + 1] if value.ndim == 1 else value[:, at]


def _values(series: Any) -> Any:
    """A column that can hold nulls becomes a masked array."""
    check_has_no_unit(series)
    if getattr(series.dtype, "na_value", None) is not sys.modules["pandas"].NA:
        return as_array(series)
    dtype = getattr(series.dtype, "numpy_dtype", None)
    if dtype is None or dtype.kind not in "biuf":
        raise BadTypeError(f"Tilewise can't read a column of {series.dtype} as numbers.")
    return np.ma.MaskedArray(series.to_numpy(dtype, na_value=0), series.isna().to_numpy())


def _column(result: Any) -> Any:
    if not np.ma.isMaskedArray(result):
        return result
    arrays = sys.modules["pandas"].arrays
    # pandas has no 16-bit floats with nulls.
    data = result.data.astype(FLOAT32) if result.dtype in HALVES else result.data
    kind = {"b": arrays.BooleanArray, "f": arrays.FloatingArray}.get(data.dtype.kind)
    return (kind or arrays.IntegerArray)(data, np.ma.getmaskarray(result))
