"""Running one segment, as a kernel or in NumPy, and writing that into the script."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise._errors import TilewiseError
from tilewise.frontends.python.membrane.script import OUT, Name, Work, blanks
from tilewise.frontends.python.membrane.vocabulary import makes_from_sizes
from tilewise.ir.symbols import Size
from tilewise.runtime.recording.inference.typed import Typed, hinted, lies_as
from tilewise.runtime.recording.libraries import ruler
from tilewise.runtime.recording.pending.products import is_slower_alone
from tilewise.runtime.recording.pending.segments import Segment
from tilewise.runtime.recording.pending.values import Value

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder

_MOST_ARITHMETIC = 16


def run_segment(
    recorder: "Recorder",
    steps: Sequence[Value],
    outputs: Sequence[Value],
    targets: Mapping[Value, Value],
    out: Any,
) -> bool:
    """Makes leaves of the outputs. Returns whether `out` has got them."""
    library, script = outputs[0].library, recorder.script
    is_whole = recorder.ledger.has_returned and script.is_open and not (script.late or library)
    arithmetic = _arithmetic_for(steps) if is_whole else []
    takes_sizes = all(own.strides_template for own in recorder.libraries)
    segment, leaves = recorder.arrays.segments.of(steps, outputs, arithmetic, takes_sizes)
    for step in steps:
        step.was_computed = True
    if library or _should_fuse(recorder, segment, steps):
        try:
            _fuse(recorder, segment, leaves, outputs, targets, out)
        except TilewiseError as error:
            if library:
                recorder.stop(str(error), error, library)
            if recorder.must_fuse or segment.names_precision:
                recorder.refuse(error)
            recorder.ledger.obstacle = recorder.ledger.obstacle or str(error)
        else:
            recorder.ledger.note_fused(segment)
            return out is not None
    recorder.ledger.note_unfused(segment)
    run = recorder.quieting.for_pending(segment.run_in_numpy)
    arrays = tuple(leaf.array for leaf in leaves)
    line = f"{{0}}(({blanks(len(leaves), 1)}), None)", run, *(leaf.operand for leaf in leaves)
    _finish(recorder, outputs, run(arrays, None), line, Work.COMPUTES)
    return False


def _arithmetic_for(steps: Sequence[Value]) -> list[Value]:
    """What Python has done to the arguments. With that in it, a kernel is the whole of a call."""
    found: set[Value] = set()
    waiting = list(steps)
    while waiting and len(found) <= _MOST_ARITHMETIC:
        for operand in waiting.pop().operands:
            is_derived = operand.array is not None and operand.operation and not operand.is_fixed
            if is_derived and operand not in found:
                found.add(operand)
                waiting.append(operand)
    return [] if waiting else sorted(found, key=attrgetter("order"))


def _should_fuse(recorder: "Recorder", segment: Segment, steps: Sequence[Value]) -> bool:
    is_single, is_made_up = len(steps) == 1, not steps[-1].has_leaves
    if recorder.script.outer and not (is_single and is_slower_alone(steps[0])):
        return True  # A loop runs in machine code only if all of its body is fused.
    if not segment.has_math and (is_single or is_made_up):
        return False
    if is_single and is_made_up and makes_from_sizes(segment.tape.steps[0][0].function):
        return False
    if recorder.must_fuse or segment.names_precision or segment.has_our_ops:
        return True
    if is_single and is_slower_alone(steps[0]):
        return False
    return recorder.ledger.is_worth_fusing(segment, recorder.script.obstacle is None)


def _allocated(recorder: "Recorder", typed: Typed) -> tuple[Any, Name]:
    _, dtype, shape, strides = hinted(typed)
    given = map(recorder.sizes.operand, (typed.shape, typed.strides))
    template = "{0}({2}, {1}, None, 0, {3})"
    name = recorder.script.step(template, np.ndarray, dtype, *given, work=Work.COMPUTES)
    return np.ndarray(shape, dtype, None, 0, strides), name


def _inputs(recorder: "Recorder", leaves: Sequence[Value]) -> tuple[tuple[Any, ...], list[Any]]:
    """What a kernel is given for these leaves, and the same in the script."""
    model = next((leaf for leaf in leaves if leaf.library), None)
    arrays, names = [leaf.array for leaf in leaves], [leaf.operand for leaf in leaves]
    for place, leaf in enumerate(leaves):
        if leaf.typed.kind is not Size:
            continue
        line: tuple[Any, ...] = ("{0}({1})", ruler, leaf.name)
        if model and model.library:
            line = "{0}({1}, {2})", model.library.ruler, model.operand, leaf.name
            arrays[place] = model.library.ruler(model.array, leaf.array)
        else:
            arrays[place] = ruler(leaf.array)
        names[place] = recorder.script.step(*line, work=Work.COMPUTES)
    return tuple(arrays) or (0.0,), names or [0.0]


def _own_targets(outputs: Sequence[Value], targets: Mapping[Value, Value]) -> dict[Value, Value]:
    """Those that the kernel writes by itself. It copies whatever input they endanger."""
    own = {value: targets[value] for value in outputs if value in targets}
    # Only NumPy's arrays can be allocated here, for the other results.
    is_whole = len(own) == len(outputs) and all(leaf.library for leaf in own.values())
    return own if is_whole or not outputs[0].library else {}


def _fuse(
    recorder: "Recorder",
    segment: Segment,
    leaves: Sequence[Value],
    outputs: Sequence[Value],
    targets: Mapping[Value, Value],
    out: Any,
) -> None:
    script, kernel, library = recorder.script, segment.kernel, outputs[0].library
    arrays, names = _inputs(recorder, [leaves[number] for number in segment.inputs])
    run = kernel.run if library is None else library.runner(kernel)
    if library and not (recorder.must_fuse or segment.has_our_ops):
        library.check(kernel, arrays)
    own = _own_targets(outputs, targets)
    place: Any = None if out is None else OUT
    work = recorder.arrays.note_writes(own.values()) if out is None else Work.WRITES
    if out is None and not (own or segment.allocates):
        results = run(arrays, None)
        made = zip(segment.results, results if len(outputs) > 1 else [results], strict=True)
        # From then on, the results are given the order in memory that NumPy's would have.
        segment.allocates = not (
            library or all(lies_as(hinted(typed), new.strides) for typed, new in made)
        )
    if out is None and (own or segment.allocates):
        out, place = _places(recorder, segment, outputs, own)
    if out is not None:
        results = run(arrays, out)
    line: tuple[Any, ...] = ("",)
    if script.is_open:
        for number, value in segment.fixed.items():
            recorder.reveal(value, leaves[number].name)
        line = f"{{0}}(({blanks(len(names), 2)}), {{1}})", run, place, *names
    written = [leaf.operand for leaf in own.values()]
    _finish(recorder, outputs, results, line, work, place is OUT, written)


def _places(
    recorder: "Recorder", segment: Segment, outputs: Sequence[Value], targets: Mapping[Value, Value]
) -> tuple[Any, Any]:
    """The kernel's `out`, and the same in the script."""
    script, arrays, names = recorder.script, [], []
    for value, typed in zip(outputs, segment.results, strict=True):
        target = targets.get(value)
        array, name = (target.array, target.operand) if target else _allocated(recorder, typed)
        arrays.append(array)
        names.append(name)
    if len(outputs) == 1:
        return arrays[0], names[0]
    return tuple(arrays), script.step(f"({blanks(len(names))})", *names, work=Work.ARRANGES)


def _finish(
    recorder: "Recorder",
    outputs: Sequence[Value],
    results: Any,
    line: tuple[Any, ...],
    work: Work,
    are_callers: bool = False,
    targets: Sequence[Any] = (),
) -> None:
    script = recorder.script
    names: Sequence[Name]
    if len(outputs) > 1:
        names = script.steps(len(outputs), *line, work=work)
    else:
        names, results = [script.step(*line, work=work)], [results]
    script.note_targets(targets)
    for value, array, name in zip(outputs, results, names, strict=True):
        if are_callers:  # They may be of any library.
            value.array, value.name = array, name
            continue
        # NumPy is particular about which results are scalars.
        kind = value.typed.kind
        if not (value.typed.shape or value.library) and type(array) is not kind:
            convert = np.asarray if kind is np.ndarray else as_scalar
            array, name = convert(array), script.step("{0}({1})", convert, name, work=Work.COMPUTES)
        value.become_leaf(array, name)


def as_scalar(array: Any) -> Any:
    return np.asarray(array)[()]
