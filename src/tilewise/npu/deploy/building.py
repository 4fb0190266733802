"""Have the vendor's tool build each NPU stage, and run the chain through its simulator."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from tilewise._files import AnyPath
from tilewise.frontends.onnx.tensors import Array, TensorSpec
from tilewise.npu.datasets.samples import Sample, Spool
from tilewise.npu.deploy.partition import NPU
from tilewise.npu.deploy.stages import Stage
from tilewise.npu.graph.values import with_outputs
from tilewise.npu.simulation.running import RunError, open_model, run_in_order
from tilewise.npu.vendors.compiler import run_vendor
from tilewise.npu.vendors.jobs import Outcome, VendorJob


@dataclass(frozen=True)
class ChainOutcome(Outcome):
    """Of all the stages together. `files` has the compiler's own, by each stage's place."""

    files: Mapping[int, bytes] = field(default_factory=dict, repr=False)


def calibration_of(stages: Sequence[Stage], samples: Iterable[Sample]) -> dict[int, Spool[Sample]]:
    """What each NPU stage reads, by its place, when the chain runs in float."""
    data = {place: Spool[Sample]() for place, stage in enumerate(stages) if stage.device == NPU}
    with ExitStack() as stack:
        earlier = stages[: max(data, default=0)]
        runs = [
            stack.enter_context(open_model(stage.model, "a calibration sample"))
            for stage in earlier
        ]
        for sample in samples:
            tensors = dict(sample)
            for stage, run in zip(earlier, runs, strict=True):
                tensors |= run({name: tensors[name] for name in stage.inputs})
            for place, spool in data.items():
                spool.append({name: tensors[name] for name in stages[place].inputs})
    return data


def build_chain(
    vendor: AnyPath, stages: Sequence[Stage], job: VendorJob, judged: Sequence[str]
) -> ChainOutcome:
    """Each stage runs on all the samples, on what the stages before it gave for them.

    The outputs have those of the `judged` tensors that leave a stage, or lie in one for the CPU.
    """
    calibration = calibration_of(stages, map(dict, job.calibration))
    steps = [dict(sample) for sample in job.inputs]
    outcomes: dict[int, Outcome] = {}
    failure = _loop_across(stages, job.states)
    for place, stage in enumerate(stages):
        inputs = [{name: step[name] for name in stage.inputs} for step in steps if not failure]
        states = {
            output: name
            for output, name in job.states.items()
            if output in stage.outputs and name in stage.inputs
        }
        if stage.device == NPU:
            own = VendorJob(stage.model, job.deployment, calibration[place], inputs, states=states)
            (outcome,) = run_vendor(vendor, [replace(own, exports=True)])
            outcomes[place], failure = outcome, failure or outcome.message
            if not outcome.builds:
                return _joined(outcomes, outcome.message, [])
            results = [_as_declared(stage.model, got) for got in outcome.outputs if got]
        else:
            try:
                results = _on_host(stage, inputs, states, judged)
            except RunError as error:
                results, failure = [], f"A CPU stage fails on the simulator's results: {error}."
        if not failure and len(results) != len(steps):
            failure = "The simulator gave no results."
        for index, result in enumerate([] if failure else results):
            steps[index] |= result
            for output, name in job.states.items() if steps[index + 1 :] else ():
                if output in result:
                    steps[index + 1][name] = result[output]
    outputs = [{name: step[name] for name in judged if name in step} for step in steps]
    return _joined(outcomes, failure, [] if failure else outputs)


def _loop_across(stages: Sequence[Stage], states: Mapping[str, str]) -> str:
    """Why the stages can't take turns, if one needs the state that a later one gives."""
    for place, stage in enumerate(stages):
        for output, name in states.items():
            if name in stage.inputs and any(
                output in later.outputs for later in stages[place + 1 :]
            ):
                return f"The simulator can't feed '{name}' back across stages."
    return ""


def _on_host(
    stage: Stage, inputs: Sequence[Sample], states: Mapping[str, str], judged: Sequence[str]
) -> list[dict[str, Array]]:
    own = {value.name for node in stage.model.graph for value in node.outputs}
    model = with_outputs(stage.model, [*stage.outputs, *filter(own.__contains__, judged)])
    with open_model(model, "a validation sample") as run:
        return [dict(results) for _, results in run_in_order(run, inputs, states)]


def _as_declared(model: ir.Model, results: Mapping[str, Array]) -> dict[str, Array]:
    """Rockchip's simulator may add axes of size 1, and gives floats for any type."""
    specs = map(TensorSpec.from_value, model.graph.outputs)
    return {
        spec.name: results[spec.name].reshape(spec.static_shape()).astype(spec.dtype)
        for spec in specs
    }


def _joined(
    outcomes: Mapping[int, Outcome], message: str, outputs: Sequence[dict[str, Array]]
) -> ChainOutcome:
    parts = list(outcomes.values())
    settings: dict[str, dict[str, object]] = {}
    for part in parts:
        for key, entries in part.settings.items():
            settings.setdefault(key, {}).update(entries)
    return ChainOutcome(
        parts[-1].name,
        parts[-1].status,
        parts[-1].version,
        message,
        [layer for part in parts for layer in part.layers],
        sum(part.partitions for part in parts),
        sum(part.cycles or 0 for part in parts) or None,
        sum(part.bytes or 0 for part in parts) or None,
        list(outputs),
        settings,
        files={place: part.file for place, part in outcomes.items() if part.file is not None},
    )
