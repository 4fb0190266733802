"""Make the structural rewrites that a model needs. They are exact, so they need no search."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.loader import annotate, true_inputs
from tilewise.npu.check.placement import judge_node, place, running_nodes
from tilewise.npu.fitting.task import default_tolerance
from tilewise.npu.graph.constants import Folding, is_standard
from tilewise.npu.graph.editing import detach, write_out_attributes
from tilewise.npu.graph.simplifying import fold_constants
from tilewise.npu.graph.values import holds_floats, operands, outside_values
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.options import Options
from tilewise.npu.legalize.preparing import restudy
from tilewise.npu.legalize.report import Rewrite
from tilewise.npu.legalize.structural.drafting import EXPLICIT_PADS, TIME_MAJOR, Draft, Drafter
from tilewise.npu.legalize.structural.masks import FloatMasks, Masks
from tilewise.npu.legalize.structural.recipes import is_used, known
from tilewise.npu.patterns.norms import find_norms
from tilewise.npu.patterns.softmax import find_softmaxes
from tilewise.targets.deployment import Deployment

# Few target files have a fact on these, and the ops that replace them are known to run.
_DOUBTFUL = ("GatherND", "ReduceL1", "ReduceSumSquare")
_USUAL = Options()


def restructure(job: Legalization) -> Legalization:
    """The job on a model in which every structural rewrite that helps is made."""
    if not job.lacking and all(node.op_type not in _DOUBTFUL for node in job.model.graph):
        return job
    model, options = job.model.clone(), job.options
    work = _Restructuring(model, job.deployment, options, is_staged=job.staging is not None)
    work.rewrite_masks(job)
    work.rewrite_nodes()
    # A recipe has to know weights, pads and shapes, which folding or a rewrite may reveal.
    if (
        work.left
        and not job.staging
        and (work.rewrites or any(map(Folding(model).folds, model.graph)))
    ):
        fold_constants(folded := model.clone())
        is_whole = options.keep <= {node.name for node in folded.graph.all_nodes()}
        if is_whole and (more := rewrite_structure(folded, job.deployment, options)):
            return restudy(job, folded, [*work.rewrites, *more])
    return restudy(job, model, work.rewrites) if work.rewrites else job


def rewrite_structure(
    model: ir.Model, deployment: Deployment, options: Options = _USUAL
) -> list[Rewrite]:
    """Make, in place, the structural rewrites that need no data."""
    work = _Restructuring(model, deployment, options)
    work.rewrite_nodes()
    return work.rewrites


def make_runnable(model: ir.Model, deployment: Deployment) -> list[Rewrite]:
    """Rewrite, in place, the valid nodes that onnxruntime can't run, and so can't calibrate."""
    work = _Restructuring(model, deployment)
    for node in list(model.graph.all_nodes()):
        given, draft = node.attributes, None
        if is_standard(node, "GRU", "LSTM", "RNN") and given.get_int("layout"):
            draft = work.drafter.by_recipe(node, TIME_MAJOR)
        elif is_standard(node, "Conv") and "SAME" in given.get_string("auto_pad", ""):
            is_dilated = set(given.get_ints("dilations", ())) - {1}
            draft = work.drafter.by_recipe(node, EXPLICIT_PADS) if is_dilated else None
        if draft is not None:
            work.replace([node], draft)
    return work.rewrites


class _Restructuring:
    """Changes `model`. `left` counts the nodes that have recipes, of which none served."""

    def __init__(
        self,
        model: ir.Model,
        deployment: Deployment,
        options: Options = _USUAL,
        *,
        is_staged: bool = False,
    ) -> None:
        self.model, self._deployment, self._keep = model, deployment, options.keep
        self.drafter = Drafter(
            model, deployment, exact_only=options.exact_only, is_staged=is_staged
        )
        self.rewrites: list[Rewrite] = []
        self.left = 0

    def rewrite_nodes(self) -> None:
        self._rewrite(self._wanting())
        if self.rewrites:  # A new Conv was judged before it had its readers.
            self._rewrite([node for node in self._wanting() if node.op_type == "Conv"])

    def _rewrite(self, nodes: Sequence[ir.Node]) -> None:
        for node in nodes:
            if node.graph is None or not self.drafter.recipes(node):
                continue
            if (draft := self.drafter.draft(node)) is not None:
                self.replace([node], draft)
            else:
                self.left += 1
        if self.rewrites:
            annotate(self.model)

    def _is_free(self, node: ir.Node) -> bool:
        return node.name not in self._keep and node.name not in self._deployment.on_host

    def _wanting(self) -> list[ir.Node]:
        model = self.model
        troubled = {
            found.node
            for found in place(model, self._deployment)
            if found.verdict.is_problem or found.node.op_type in _DOUBTFUL
        }
        running = running_nodes(model, Folding(model))
        # A norm, or a softmax that is written out, is rewritten as a whole, later.
        wholes = [norm.nodes for norm in find_norms(running, {})]
        wholes += [each.nodes for each in find_softmaxes(running) if each.nodes[1:]]
        troubled = troubled.difference(*wholes)
        return [
            node
            for node in filter(self._is_free, running)
            if node in troubled or self.drafter.has_too_many_axes(node)
        ]

    def rewrite_masks(self, job: Legalization) -> None:
        wanting = set(self._wanting())
        if job.grids or all(
            holds_floats(value) for node in wanting for value in operands(node)[:1]
        ):
            return
        binary = {str(value.name) for value in true_inputs(job.model) if not holds_floats(value)}
        for sample in job.samples if binary else ():
            binary = {name for name in binary if np.isin(sample[name], (0, 1)).all()}
        finite = {name for name, seen in job.seen.items() if seen.all_finite}
        for region in list(Masks(self.model.graph, Folding(self.model), binary).regions()):
            if not wanting.isdisjoint(region) and all(map(self._is_free, region)):
                self._rewrite_region(region, wanting, finite)

    def _rewrite_region(
        self, region: list[ir.Node], wanting: set[ir.Node], finite: Collection[str | None]
    ) -> None:
        """All of it or nothing, and only if that leaves the CPU fewer nodes."""
        ends = [node for node in region if holds_floats(node.outputs[0])]
        draft = self.drafter.written(
            ends[0],
            ends[0].outputs[0].dtype,
            "a mask, computed in floats",
            lambda build: list(map(FloatMasks(region, build, finite).end, ends)),
        )
        if draft is None or (draft := self.drafter.mended(draft, ends[0])) is None:
            return
        gone = set(ends)
        for node in reversed(region):
            if not node.outputs[0].is_graph_output() and gone.issuperset(node.successors()):
                gone.add(node)
        verdicts = (judge_node(node, self._deployment) for node in draft.nodes)
        if sum(verdict.is_problem for verdict in verdicts) < len(gone & wanting):
            self.replace(ends, draft)
            self.model.graph.sort()
        else:
            detach(draft.nodes)

    def replace(self, nodes: Sequence[ir.Node], draft: Draft) -> None:
        """The draft's results take the place and the names of the nodes' own."""
        graph, names = known(nodes[0].graph), self.drafter.names
        build = names.builder(graph, str(nodes[0].name))
        unnamed = {value for node in draft.nodes for value in node.outputs}
        outputs = (value for node in nodes for value in node.outputs)
        for old, result in zip(outputs, draft.results, strict=True):
            if result is None or not is_used(old):
                continue
            if result not in unnamed:
                result = build.op("Identity", result)
            unnamed.discard(result)
            result.name, result.type = old.name, old.type or result.type
            is_declared = old.is_graph_output() or result.shape is None
            result.shape = old.shape if is_declared and old.shape is not None else result.shape
            old.replace_all_uses_with(result, replace_graph_outputs=True)
        added = [*draft.nodes, *build.nodes]
        for value in outside_values(added):
            if value.graph is None:
                graph.register_initializer(value)
        graph.insert_before(nodes[0], added)
        for node in added:
            write_out_attributes(node)
        gone = [node for node in _removed(nodes) if not names.is_new(node.name)][::-1] or nodes
        self.rewrites.append(
            Rewrite(
                nodes=[str(node.name) for node in gone],
                ops=[node.op_type for node in gone],
                strategy=draft.strategy,
                exact=True,
                quantize=self._deployment.dtype,
                tolerance=default_tolerance(self._deployment.scheme),
                added_nodes=len(added),
            )
        )


def _removed(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    """Removes the nodes, and all that only they read. Yields those that worked on the data."""
    waiting = [(node, True) for node in nodes]
    while waiting:
        node, has_data = waiting.pop()
        if node.graph is None or any(map(is_used, node.outputs)):
            continue
        read = operands(node)
        node.graph.remove(node, safe=True)
        for value in read:
            if (producer := value.producer()) is not None:
                waiting.append((producer, has_data and value is read[0] and bool(producer.inputs)))
            elif value.is_initializer() and not (is_used(value) or value.is_graph_input()):
                del known(value.graph).initializers[str(value.name)]
        if has_data:
            yield node
