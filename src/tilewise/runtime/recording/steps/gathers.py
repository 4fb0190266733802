"""`x[indices]`. The indices are tested at once, so that an error comes from this very line."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tilewise._errors import TilewiseError
from tilewise.frontends.python.membrane.proxies import Proxy
from tilewise.frontends.python.tensor_methods import outline
from tilewise.ir.dtypes import DType
from tilewise.runtime.recording.pending.operands import (
    NotFusedError,
    arrays_in,
    is_array,
    number_in,
)
from tilewise.runtime.recording.steps import fusing
from tilewise.runtime.recording.steps.encoding import Lifting
from tilewise.runtime.recording.steps.preconditions import are_within, elements_beside

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder


def is_gather(index: Any) -> bool:
    """Whether it has an array or a list of integers, and no mask."""
    parts = index if type(index) is tuple else (index,)
    arrays = [part._tw.node for part in parts if is_array(part)]
    if any(node.typed.dtype.kind not in "iu" or node.mask for node in arrays):
        return False
    return any(node.typed.shape for node in arrays) or any(map(_is_list, parts))


def _is_list(part: Any) -> bool:
    return type(part) is list and bool(part) and all(type(item) is int for item in part)


def _index_dtype(part: Any) -> DType | None:
    return part._tw.node.typed.dtype if is_array(part) and part._tw.node.typed.shape else None


def read(recorder: "Recorder", base: Proxy, index: Any) -> Any:
    parts: Sequence[Any] = index if type(index) is tuple else (index,)
    named = [part for part in parts if part is not None]
    rank = len(base._tw.node.typed.shape)
    ellipses = [place for place, part in enumerate(named) if part is ...]
    if base._tw.node.mask or len(ellipses) > 1 or len(named) - len(ellipses) > rank:
        raise NotFusedError
    libraries = {handle.node.library for handle in arrays_in((base, *parts))}
    for library in filter(None, libraries):
        try:
            library.check_index(outline(parts, _index_dtype))
        except TilewiseError as error:
            recorder.refuse(error)
    is_numpys = not any(libraries)
    for place, part in enumerate(named if is_numpys else ()):
        if part is ... or type(part) is slice:
            continue
        axis = place - len(named) if ellipses and place > ellipses[0] else place
        if not (is_array(part) or _is_list(part) or type(number_in(part)) is int):
            raise NotFusedError
        repeats = elements_beside(base, axis)
        if not recorder.test(partial(are_within, recorder, part, base, axis, repeats)):
            raise NotFusedError
    return fusing.apply(recorder, operator.getitem, (base, index), {}, Lifting.FLOATS)
