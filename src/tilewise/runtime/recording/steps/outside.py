"""Steps that run in NumPy or other code: what must be computed first, and who refuses them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise._errors import TilewiseError
from tilewise.frontends.python.forms.refusals import refusal_of
from tilewise.frontends.python.membrane.proxies import Proxy
from tilewise.frontends.python.membrane.script import Work
from tilewise.frontends.python.membrane.vocabulary import Effect
from tilewise.ir.symbols import hint
from tilewise.runtime.recording.float_errors import raises_float_errors
from tilewise.runtime.recording.inference.operations import method
from tilewise.runtime.recording.pending.operands import arrays_in
from tilewise.runtime.recording.pending.segments import bytes_of
from tilewise.runtime.recording.pending.values import ArrayHandle
from tilewise.runtime.recording.steps.entering import ANYWHERE, Origin
from tilewise.runtime.recording.steps.masks import gather_error
from tilewise.runtime.recording.steps.uses import has_varying_size, is_sure

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder


class Outside:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        # Why the step at hand is not fused.
        self.cause: TilewiseError | None = None
        # The error that a strict kernel has for that step, if NumPy has none.
        self._refusal: TilewiseError | None = None
        self.origin_of_result = ANYWHERE

    def refuse_if_strict(self) -> None:
        """Once the step has run, since NumPy's own error comes before a strict kernel's."""
        if self._refusal:
            self._recorder.refuse(self._refusal)

    def prepare(
        self, spelled: str | None, operands: Sequence[Any], effect: Effect, is_deep: bool
    ) -> Work:
        """As `Stepping.prepare`."""
        recorder = self._recorder
        arrays, handles, is_pure = recorder.arrays, arrays_in(operands), effect is Effect.PURE
        cause, self.cause, self._refusal = self.cause, None, None
        if handles and spelled and (is_pure or effect is Effect.UNKNOWN):
            self._note_in_numpy(spelled, handles, is_pure, cause)
        for handle in handles:
            recorder.check_use(handle)
        if effect is Effect.UNKNOWN:
            arrays.settle_all()
            arrays.rebase_all()
        elif arrays.written and is_deep:
            arrays.commit()
        if handles:
            arrays.settle(handles)
        if is_deep or any(handle.node.is_data or handle.node.typed.shape for handle in handles):
            arrays.verify()
        is_data = any(handle.node.is_data for handle in handles) or (is_deep and is_pure)
        is_fresh = is_pure and spelled not in (None, ".base")
        is_fresh = is_fresh and not any(map(recorder.holds_items, operands))
        self.origin_of_result = Origin(is_data or spelled is None, is_fresh)
        if not (is_deep or any(handle.node.typed.kind is np.ndarray for handle in handles)):
            return Work.NONE
        can_fail = raises_float_errors() or any(map(recorder.is_object, operands))
        is_certain = bool(spelled and is_sure(spelled) and not can_fail)
        return recorder.sizes.work_on([handle.node.typed for handle in handles], is_certain)

    def _note_in_numpy(
        self,
        spelled: str,
        handles: Sequence[ArrayHandle],
        is_pure: bool,
        cause: TilewiseError | None,
    ) -> None:
        recorder = self._recorder
        library = next((handle.node.library for handle in handles if handle.node.library), None)
        is_data = any(handle.node.is_data for handle in handles) and not recorder.is_testing
        if library or (recorder.is_strict and is_data):
            error = type(cause)(*cause.args) if cause else refusal_of(spelled)
            if library:
                reason = f"{library.result_class.__name__} has its own rules for {spelled}"
                recorder.stop(
                    recorder.ledger.at_line(reason), None if library.is_on_host else error, library
                )
            if not is_pure:
                recorder.refuse(error)
            self._refusal = error
        if has_varying_size(spelled):
            self.note_varying_size()
        if is_data:
            recorder.ledger.note_in_numpy(
                spelled, max(hint(bytes_of(handle.node)) for handle in handles)
            )

    def gather(self, handles: Sequence[ArrayHandle]) -> None:
        """The lengths of parts under masks are needed."""
        parts = [handle.proxy() for handle in handles if handle.node.mask]
        self.cause = gather_error()
        self.prepare("indexing by a mask", parts, Effect.PURE, False)
        self.refuse_if_strict()

    def note_varying_size(self) -> None:
        self._recorder.script.close("the size of one of its arrays depends on the data")
        self._recorder.ledger.has_varying_sizes = True

    def as_number(self, scalar: Proxy) -> Any:
        """For a result that NumPy hands over as a Python number."""
        if self._recorder.is_strict or scalar._tw.node.library:
            return scalar
        return self._recorder.perform(method("item"), None, (scalar,), {}, Effect.PURE, "item")
