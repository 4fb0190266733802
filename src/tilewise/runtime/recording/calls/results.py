"""The end of a recorded run: its results become real, in new arrays or in `out`."""

from typing import Any

from tilewise._errors import BadTypeError, UnsupportedError
from tilewise.frontends.python.constants import Kind, kind_of
from tilewise.frontends.python.membrane.script import OUT, Work
from tilewise.runtime.graph_kernel import copier
from tilewise.runtime.recording.inference.typed import size_of
from tilewise.runtime.recording.pending.ledger import is_short
from tilewise.runtime.recording.pending.operands import arrays_in, is_array
from tilewise.runtime.recording.recorder import Recorder


def fill(results: Any, out: Any) -> Any:
    """Put the results of a call in the kernel's own `out`."""
    is_several = type(results) in (tuple, list)
    values = tuple(results) if is_several else (results,)
    if not values or any(kind_of(value) not in (Kind.ARRAY, Kind.NUMBER) for value in values):
        raise BadTypeError("out= is given, but the function does not return arrays. Drop it.")
    filled = copier(is_several).run(values, out)
    return type(results)(filled) if is_several else filled


def finish(recorder: Recorder, result: Any, out: Any) -> dict[str, Any]:
    arrays, script = recorder.arrays, recorder.script
    recorder.ledger.has_returned = True
    handles = arrays_in([result])
    owners = [handle if handle.owner is None else handle.owner._tw for handle in handles]
    for handle, owner in zip(handles, owners, strict=True):
        if handle.refusal:
            recorder.refuse(UnsupportedError(handle.refusal))
        # Part of a temporary array is quicker to compute than all of it.
        is_part = owner.node.array is None and size_of(handle.node.typed) < size_of(
            owner.node.typed
        )
        if is_part and owners.count(owner) == 1 and not recorder.scopes.has_stores():
            arrays.detach(handle)
    del owners
    if any(handle.node.mask for handle in handles):
        recorder.outside.gather(handles)
    is_filled = False
    results = list(result) if type(result) in (tuple, list) else [result]
    if out is not None and all(map(is_array, results)) and not arrays.written:
        wanted = [inner._tw.node for inner in results]
        if wanted and len(set(wanted)) == len(wanted) and set(wanted) == set(arrays.live()):
            is_filled = arrays.evaluate(wanted, out=out)
    arrays.settle_all([handle.node for handle in handles if handle.owner is None])
    arrays.settle(handles)
    recorder.guard_identities()
    name = recorder.name_of(result)
    result = recorder.escape(result)
    recorder.synchronize()
    if out is not None and not is_filled:
        result, name = (
            fill(result, out),
            script.step("{0}({1}, {2})", fill, name, OUT, work=Work.WRITES),
        )
    recorder.has_effects |= out is not None
    # Whether a long run is recorded at all depends on how much work its steps do.
    if not (recorder.must_fuse or recorder.libraries or is_short(recorder.uses)):
        recorder.sizes.fix()
    recorder.sizes.write_guards()
    return {"result": result, "name": name}
