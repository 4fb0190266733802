"""Random numbers. To draw them changes nothing that the function reads, so a replay can too."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.frontends.python.membrane.proxies import Proxy
from tilewise.frontends.python.membrane.script import Name, Work
from tilewise.frontends.python.membrane.vocabulary import spelling_of
from tilewise.ir.layout import dense_layout
from tilewise.ir.symbols import hint
from tilewise.runtime.recording.inference.typed import SMALLEST_SYMBOL, Typed
from tilewise.runtime.recording.pending.operands import is_array, number_in
from tilewise.runtime.recording.steps.entering import Origin

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder


def draw(
    recorder: "Recorder",
    function: Any,
    name: Name | None,
    arguments: Sequence[Any],
    named: Mapping[str, Any],
) -> Any:
    given = (*arguments, *named.values())
    is_constant = all(type(one) is not Proxy or type(number_in(one)) is int for one in given)
    recorder.ledger.note_drawn(spelling_of(function))
    work = Work.WRITES if is_constant else Work.WRITES_OR_FAILS
    lengths, others = _shape_and_others(function, arguments, named)
    shape = tuple(_length(recorder, inner) for inner in lengths)
    _reveal(recorder, others)
    recorder.arrays.verify()
    recorder.before_change("it draws random numbers")
    result, step = recorder.step(function, name, arguments, named, "", work)
    recorder.outside.origin_of_result = Origin(is_data=False, is_fresh=True)
    inner = recorder.wrap_result(result, step)
    is_general = is_array(inner) and tuple not in map(type, others)
    if is_general and shape and result.shape == tuple(map(hint, shape)):
        inner._tw.node.typed = Typed(np.ndarray, *dense_layout(result.dtype, shape))
    else:
        _reveal(recorder, lengths)
    return inner


def _shape_and_others(
    function: Any, arguments: Sequence[Any], named: Mapping[str, Any]
) -> tuple[Sequence[Any], Sequence[Any]]:
    """The arguments that may be the result's sizes, and the rest."""
    others = [value for keyword, value in named.items() if keyword != "size"]
    if function.__name__ in ("rand", "randn"):
        return arguments, others
    *leading, size = (*arguments, named["size"]) if "size" in named else arguments or [()]
    return size if type(size) is tuple else [size], [*leading, *others]


def _length(recorder: "Recorder", inner: Any) -> Any:
    """A symbol if it varies. One that NumPy might refuse is a constant."""
    if type(inner) is not Proxy or type(value := number_in(inner)) is not int:
        return inner if type(inner) is int else None
    size = recorder.sizes.of_index(value, inner._tw.name)
    is_symbol = size is not value and size >= SMALLEST_SYMBOL
    return size if is_symbol else recorder.reveal(value, inner._tw.name)


def _reveal(recorder: "Recorder", arguments: Sequence[Any]) -> None:
    """An integer may decide the result's shape, or whether there is an error."""
    for inner in (item for one in arguments for item in (one if type(one) is tuple else [one])):
        if type(inner) is Proxy and type(number_in(inner)) is int:
            recorder.reveal(inner._tw.value, inner._tw.name)
