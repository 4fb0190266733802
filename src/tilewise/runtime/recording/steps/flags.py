"""`x.flags` of an array that may be pending. Libraries ask it before they write to an array."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.frontends.python.membrane.proxies import Proxy, proxy_of
from tilewise.frontends.python.membrane.vocabulary import Effect
from tilewise.ir.lazy import lazy
from tilewise.runtime.recording.inference.operations import attribute

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder


def _is_new(recorder: "Recorder", array: Proxy) -> bool:
    """Whether this run has made it, and no other code can have made it read-only."""
    handle = array._tw
    is_pending = handle.node.array is None and all(view.is_writable for view in handle.views)
    is_owned = handle.owner is None or handle.owner._tw.node.array is None
    return (is_pending and is_owned) or recorder.books.holds(array)


class _Flags:
    """A handle that is its own membrane. Any use but `.writeable` is one of the real flags."""

    node = owner = None

    def __init__(self, recorder: "Recorder", array: Proxy) -> None:
        self._recorder, self._array = recorder, array

    @lazy
    def _real(self) -> Any:
        read = attribute("flags")
        return self._recorder.perform(read, None, (self._array,), {}, Effect.PURE, ".flags")._tw

    @property
    def membrane(self) -> "_Flags":
        return self

    @property
    def value(self) -> Any:
        return self._real.value

    @property
    def name(self) -> Any:
        return self._real.name

    def attribute(self, proxy: Proxy, name: str) -> Any:
        if name == "writeable" and _is_new(self._recorder, self._array):
            return True
        return self._recorder.attribute(proxy, name)

    def __getattr__(self, use: str) -> Any:
        return getattr(self._recorder, use)


def flags_of(recorder: "Recorder", array: Proxy) -> Proxy | None:
    """None if the array must be asked itself."""
    is_numpys = array._tw.node.typed.kind is np.ndarray and not array._tw.node.library
    return proxy_of(_Flags(recorder, array)) if is_numpys and _is_new(recorder, array) else None
