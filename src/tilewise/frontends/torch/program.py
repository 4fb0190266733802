"""Connected ATen ops, apart from the graph that held them. Equal layers give equal programs."""

import operator
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import torch

from tilewise._errors import TilewiseError
from tilewise.frontends.python.trace import trace
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.frontends.torch import elementwise, indexing, reductions, views  # noqa: F401
from tilewise.frontends.torch.lowering import CHECKING, RULES, Checked, Site, op_name, rule_name
from tilewise.interop.torch import compat
from tilewise.interop.torch.tensors import TORCH_DTYPES
from tilewise.ir.dtypes import BOOL, HALVES, DType
from tilewise.ir.graph import Graph, positions
from tilewise.ir.node import INPUT, Node, input_node
from tilewise.ops.along.registry import AXIS_OPS
from tilewise.ops.along.sizes import size
from tilewise.ops.conversions import cast
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import OPS, Precision
from tilewise.ops.traced import CAST, Traced, as_traced, scalar_operand
from tilewise.passes.expand import expand

aten = torch.ops.aten

DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

_MOST_NAMES = 6


class Source(Enum):
    TENSOR = "an argument that is a tensor"
    NUMBER = "a symbolic number that is computed with, which the code gets when it runs"
    SIZE = "a symbolic number that shapes a view, which the code gets as a ruler's length"
    STEP = "an earlier step's result"


class Ref(NamedTuple):
    source: Source
    index: int  # type: ignore[assignment]


class AtenCall(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # None for `getitem`.
    site: Site | None
    # The dtypes of the call's results.
    dtypes: tuple[DType, ...]


class _AtenTracedFunction(TracedFunction):
    def shaping_inputs(self, output: int) -> tuple[int, ...]:
        """The inputs that shape an output. Unlike in a kernel, a constant keeps its own shape."""
        return positions(self.graph.sources[self.graph.outputs[output]])


class Program(NamedTuple):
    """A fused group of ATen ops. Its arguments are the tensors, the numbers, then the sizes."""

    steps: tuple[AtenCall, ...]
    # The types of the tensors and the numbers.
    operands: tuple[Operand, ...]
    tensor_count: int
    # The steps whose results it returns.
    results: tuple[int, ...]

    @property
    def name(self) -> str:
        """Its first few ops."""
        steps = [step for step in self.steps if step.site is not None]
        computing = [step for step in steps if not step.target.is_view] or steps
        names = dict.fromkeys(op_name(step.target).strip("_") for step in computing)
        return "_".join(list(names)[:_MOST_NAMES])

    @property
    def checks_indices(self) -> bool:
        """If so, its traced function has a last result that says whether one is out of range."""
        return any(rule_name(step.target) in CHECKING for step in self.steps)

    def run_in_pytorch(self, arguments: Sequence[Any]) -> list[Any]:
        count = len(self.operands)
        sizes = (len(given) if torch.is_tensor(given) else given for given in arguments[count:])
        return self._run(
            (*arguments[:count], *sizes), lambda step, args, kwargs: step.target(*args, **kwargs)
        )

    def traced_function(self, sizes: Sequence[int | None], precision: Precision) -> TracedFunction:
        """`sizes` has None for each that is the length of a ruler."""
        count = len(self.operands)

        def function(*values: Traced) -> list[Any]:
            checks: list[Traced] = []
            pairs = zip(sizes, values[count:], strict=True)
            given = (size(ruler, 0) if number is None else number for number, ruler in pairs)
            results = self._run((*values[:count], *given), partial(_lower, checks))
            return [*results, reduce(operator.or_, checks)] if checks else results

        rulers = (Operand(BOOL) if number is None else scalar_operand(number) for number in sizes)
        operands = (*self.operands, *rulers)
        graph, _ = trace(function, operands)
        if precision == "exact":
            graph = graph.rewrite(_exact_where_offered)
        return _AtenTracedFunction(operands, graph, True, precision)

    def _run(self, arguments: Sequence[Any], apply: Callable[..., Any]) -> list[Any]:
        done: list[Any] = []
        values = {
            Source.TENSOR: arguments,
            Source.NUMBER: arguments[self.tensor_count :],
            Source.SIZE: arguments[len(self.operands) :],
            Source.STEP: done,
        }

        def given(template: Any) -> Any:
            if isinstance(template, Ref):
                return values[template.source][template.index]
            return tuple(map(given, template)) if isinstance(template, tuple) else template

        for step in self.steps:
            kwargs = {name: given(template) for name, template in step.kwargs.items()}
            done.append(apply(step, given(step.args), kwargs))
        return [result for place in self.results for result in as_tuple(done[place])]


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _lower(
    checks: list[Traced], step: AtenCall, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if step.site is None:
        return operator.getitem(*args)
    arguments = [argument.value for argument in compat.arguments_of(step.target, args, kwargs)]
    result = RULES[str(rule_name(step.target))](step.site, *arguments)
    if isinstance(result, Checked):
        checks.append(result.is_bad)
        result = result.value
    pairs = zip(as_tuple(result), step.dtypes, strict=True)
    stored = tuple(_as_stored(as_traced(value), dtype) for value, dtype in pairs)
    return stored if isinstance(result, tuple) else stored[0]


def _as_stored(value: Traced, dtype: DType) -> Traced:
    """The value as eager PyTorch would store it, so that a 16-bit one is rounded here too."""
    is_rounded = value.node.op in (CAST, INPUT) and value.dtype == dtype
    if is_rounded or (value.dtype == dtype and dtype not in HALVES):
        return Traced(value.node)
    return cast(value, dtype)


def _exact_where_offered(node: Node, args: tuple[Node, ...]) -> Node:
    if node.op in AXIS_OPS and hasattr(node.attribute, "precision"):
        return Node(node.op, node.dtype, args, node.attribute._replace(precision="high"))
    if node.op in OPS and not _offers_exact(
        node.op, node.dtype, tuple(operand.dtype for operand in args)
    ):
        return Node(node.op, node.dtype, args, "high")
    return node.with_args(args)


@cache
def _offers_exact(name: str, dtype: DType, operands: tuple[DType, ...]) -> bool:
    inputs = tuple(input_node(place, operand) for place, operand in enumerate(operands))
    try:
        expand(Graph(inputs, (Node(name, dtype, inputs),)), "exact")
    except TilewiseError:
        return False
    return True


def value_of(node: Any) -> Any:
    """The tensor without data, or the symbol, that stands for an argument."""
    return node.meta.get("val") if isinstance(node, torch.fx.Node) else node


def program_of(members: Sequence[Any], results: Sequence[Any]) -> tuple[Program, list[Any]]:
    """The program of some of a graph's nodes, and the nodes that are its arguments."""
    places = {node: place for place, node in enumerate(members)}
    inputs: dict[Source, dict[Any, int]] = {source: {} for source in Source}

    def refer(argument: Any, is_size: bool) -> Any:
        if isinstance(argument, tuple | list):
            return tuple(refer(part, is_size) for part in argument)
        if not isinstance(argument, torch.fx.Node):
            return argument
        if argument in places:
            return Ref(Source.STEP, places[argument])
        is_tensor = isinstance(value_of(argument), torch.Tensor)
        source = Source.TENSOR if is_tensor else Source.SIZE if is_size else Source.NUMBER
        return Ref(source, inputs[source].setdefault(argument, len(inputs[source])))

    steps = []
    for node in members:
        if node.target is operator.getitem:
            steps.append(AtenCall(node.target, refer(node.args, False), {}, None, ()))
            continue
        arguments = compat.arguments_of(node.target, node.args, node.kwargs)
        counts = node.target.overloadpacket is aten.arange
        refs = {
            argument.name: refer(argument.value, argument.is_size or counts)
            for argument in arguments
        }
        args = tuple(refs.values())[: len(node.args)]
        dtypes = tuple(DTYPES[result.dtype] for result in as_tuple(value_of(node)))
        site = _site([value_of(argument.value) for argument in arguments], dtypes[0])
        # An update is a result like any other, which the caller has stored in the argument.
        target = aten.copy.default if node.target is aten.copy_.default else node.target
        steps.append(
            AtenCall(target, args, {name: refs[name] for name in node.kwargs}, site, dtypes)
        )

    tensors, numbers, sizes = (list(inputs[source]) for source in list(Source)[:3])
    operands = (
        *(Operand(DTYPES[value_of(node).dtype]) for node in tensors),
        *(scalar_operand(_example(value_of(node))) for node in numbers),
    )
    program = Program(
        tuple(steps), operands, len(tensors), tuple(places[result] for result in results)
    )
    return program, [*tensors, *numbers, *sizes]


def _example(value: Any) -> Any:
    return compat.hint_of(value) if isinstance(value, SYMBOLS) else value


def _site(values: Sequence[Any], dtype: DType) -> Site:
    shapes = tuple(
        tuple(size if isinstance(size, int) else None for size in value.shape)
        if isinstance(value, torch.Tensor)
        else None
        for value in values
    )
    operands = [
        _example(value)
        for value in values
        if isinstance(value, (torch.Tensor, int, float, *SYMBOLS))
    ]
    if dtype != BOOL or not operands:
        return Site(dtype, dtype, shapes)
    first, second = (*operands, *operands)[:2]
    return Site(dtype, DTYPES[torch.result_type(first, second)], shapes)
