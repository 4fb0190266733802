"""Bring a model into the form that rewrites need, and measure it."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

import onnx_ir as ir

from tilewise._errors import BadValueError
from tilewise.npu.build import Build
from tilewise.npu.datasets.samples import Sample, Spool
from tilewise.npu.graph.constants import is_standard
from tilewise.npu.graph.editing import write_out_attributes
from tilewise.npu.graph.values import all_values, holds_floats, operands
from tilewise.npu.legalize.job import Legalization, Request, track
from tilewise.npu.legalize.opset import fit_opset
from tilewise.npu.legalize.qdq import annotate_through_quantization, given_grids
from tilewise.npu.legalize.report import Rewrite
from tilewise.npu.legalize.weights import spool_weights
from tilewise.npu.quantize.calibration import Calibration
from tilewise.npu.quantize.grids import IntegerGrid
from tilewise.npu.simulation.ranges import measure_ranges
from tilewise.npu.simulation.running import Case
from tilewise.targets.deployment import Deployment
from tilewise.targets.section import did_you_mean

_MAX_COMPARED_SAMPLES = 8


def normalize(model: ir.Model, deployment: Deployment) -> ir.Model:
    """The model with its shapes, in an opset that the toolchain takes, where that is possible."""
    annotate_through_quantization(model)
    model = fit_opset(model, deployment)
    # rknn-toolkit2 crashes on a layer norm that leaves a default out, and Pulsar2 6.0 on an Elu.
    # Other nodes stay as they are, since a compiler may also refuse a default written out.
    for node in model.graph.all_nodes():
        if is_standard(node, "LayerNormalization", "Elu"):
            write_out_attributes(node)
    spool_weights(model)
    return model


def study(model: ir.Model, request: Request) -> Legalization:
    """Find each node's type and each tensor's range, in a model that is normalized."""
    _require_nodes(model, request.options.keep)
    grids = given_grids(model)
    deployment, layer_types = _types(model, request.build, grids)
    calibration, count, first_cases = _calibrate(model, request)
    # A fit must hold on every code of a scale that is given, whatever this data reaches.
    for value in grids.keys() & calibration.keys():
        low, high = grids[value].limits.tolist()
        calibration[value] = replace(calibration[value], low=low, high=high, set_by=())
    return Legalization(
        **{field.name: getattr(request, field.name) for field in fields(Request)},
        model=model,
        deployment=deployment,
        layer_types=layer_types,
        grids=grids,
        calibration=calibration,
        sample_count=count,
        first_cases=first_cases,
    )


def restudy(job: Legalization, model: ir.Model, rewrites: Iterable[Rewrite]) -> Legalization:
    """The job on `model`, a copy of the job's own in which these rewrites were made."""
    annotate_through_quantization(model)
    return replace(study(model, job), rewrites=(*job.rewrites, *rewrites), source=job.original)


def _require_nodes(model: ir.Model, names: Iterable[str]) -> None:
    nodes = [str(node.name) for node in model.graph.all_nodes()]
    for name in sorted(set(names).difference(nodes)):
        hint = did_you_mean(name, nodes) or " tilewise check lists the names."
        raise BadValueError(f"--keep names {name!r}, which is not a node of the model.{hint}")


def _types(
    model: ir.Model, build: Build, grids: Mapping[ir.Value, IntegerGrid]
) -> tuple[Deployment, Mapping[str, str]]:
    """A QDQ model's own types win over the options. A node has the widest of its tensors'."""
    deployment = build.deployment
    if not grids:
        return deployment, {} if build.config is None else build.config.layer_types(model)
    ((usual, _),) = Counter(grid.dtype for grid in grids.values()).most_common(1)
    if usual in deployment.target.schemes:
        deployment = replace(deployment, dtype=usual)
    types = {}
    for node in model.graph.all_nodes():
        own = [grids[value].dtype for value in (*operands(node), *node.outputs) if value in grids]
        types[str(node.name)] = max(own, key=lambda dtype: dtype.endswith("16"), default=usual)
    return deployment, types


def _calibrate(model: ir.Model, request: Request) -> tuple[Calibration[ir.Value], int, Spool[Case]]:
    """Every tensor's range, the number of samples, and the first of them with their outputs."""
    first_cases, numbers = Spool[Case](), itertools.count()

    def record(sample: Sample, outputs: list[Any]) -> None:
        if next(numbers) < _MAX_COMPARED_SAMPLES:
            first_cases.append((sample, outputs))

    calibration = measure_ranges(
        model,
        [value for value in all_values(model) if value.const_value is None and holds_floats(value)],
        lambda: track(request.progress, "Measuring ranges", request.samples, request.samples.count),
        record,
    )
    return calibration, next(numbers), first_cases
