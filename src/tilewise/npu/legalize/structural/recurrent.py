"""GRU, LSTM and RNN, written out step by step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.nodes import attributes_of
from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.constants import constant_value
from tilewise.npu.legalize.structural.recipes import (
    Results,
    again,
    is_used,
    joined,
    known,
    operand,
    ranked_sizes,
    require,
    setting,
    transposed,
)

# A step is about 20 nodes, and compilers slow down badly past some thousands.
MOST_STEPS = 64

_LENGTHS, _FIRST_STATE, _PEEPHOLES = 4, 5, 7
_REVERSES = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_USUAL_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}
# With the defaults of the parameters that each takes. None is for one that has no default.
_ACTIVATIONS: dict[str, dict[str, float | None]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    **{name: {"alpha": None, "beta": None} for name in ("Affine", "ScaledTanh")},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": None},
    "Elu": {"alpha": None},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
}

_Activation = Callable[[ir.Value], ir.Value]
# The hidden state, and for an LSTM the cell's too, each (1, batch, hidden). None stands for zeros.
_State = list[ir.Value | None]


def time_major(node: ir.Node, build: NodeBuilder) -> Results:
    """The same layer with no `layout`, between Transposes if the batch came first."""
    require("layout" in node.attributes)
    swap = [1, 0, 2] if node.attributes.get_int("layout") else [0, 1, 2]
    operands = [
        transposed(build, value, swap) if value and index in (0, 5, 6) else value
        for index, value in enumerate(node.inputs)
    ]
    results = again(node, build, *operands, layout=None)
    orders = [[2, 0, 1, 3] if swap[0] else [], swap, swap]
    return [
        transposed(build, result, order) if is_used(old) else None
        for old, result, order in zip(node.outputs, results, orders, strict=False)
    ]


def without_idle_inputs(node: ir.Node, build: NodeBuilder) -> Results:
    """Lengths that are all the whole sequence's change nothing, nor do peepholes of zeros."""
    steps = ranked_sizes(node.inputs[0])[node.attributes.get_int("layout", 0)]
    operands = list(node.inputs)
    for index, idle in ((_LENGTHS, steps), (_PEEPHOLES, 0)):
        array = constant_value(operand(node, index))
        if array is not None and (array == idle).all():
            operands[index] = None
    require(operands != list(node.inputs))
    while operands[-1] is None:
        operands.pop()
    return again(node, build, *operands)


def unrolled(node: ir.Node, build: NodeBuilder) -> Results:
    require(not node.attributes.get_int("layout"))
    steps = known(ranked_sizes(node.inputs[0])[0])
    require(0 < steps <= MOST_STEPS)
    direction = node.attributes.get_string("direction", "forward")
    reverses = known(_REVERSES.get(direction))
    activations = list(_activations(node, build, len(reverses)))
    share = len(activations) // len(reverses)
    masks = _masks(node, build, steps)
    sequences, last_states = [], []
    for index, reverse in enumerate(reverses):
        cell = _Cell(node, build, index, steps, activations[index * share :][:share])
        outputs, state = cell.run(range(steps)[:: -1 if reverse else 1], masks)
        sequences.append(outputs)
        last_states.append(state)

    results: list[ir.Value | None] = [None] * len(node.outputs)
    for place, old in enumerate(node.outputs):
        if is_used(old) and place == 0:
            ways = [build.along("Unsqueeze", joined(build, way, 0), [1]) for way in sequences]
            results[place] = joined(build, ways, 1)
        elif is_used(old):
            last = joined(build, [known(state[place - 1]) for state in last_states], 0)
            # As in onnxruntime, a sequence of no steps ends in zeros.
            results[place] = last if masks[0] is None else build.op("Mul", last, masks[0])
    return results


def _activations(node: ir.Node, build: NodeBuilder, directions: int) -> Iterator[_Activation]:
    """Each takes the next alpha and the next beta, if it has such parameters."""
    usual = _USUAL_ACTIVATIONS[node.op_type] * directions
    names = list(node.attributes.get_strings("activations") or usual)[: len(usual)]
    require(len(names) == len(usual))
    given = {
        name: iter(node.attributes.get_floats(f"activation_{name}", ()))
        for name in ("alpha", "beta")
    }
    for name in names:
        op = known(next((op for op in _ACTIVATIONS if op.lower() == name.lower()), None))
        defaults = _ACTIVATIONS[op].items()
        parameters = {key: known(next(given[key], default)) for key, default in defaults}
        yield partial(_activate, build, op, parameters)


def _activate(build: NodeBuilder, op: str, parameters: dict[str, float], x: ir.Value) -> ir.Value:
    if op == "Affine":
        return build.op("Add", build.op("Mul", x, parameters["alpha"]), parameters["beta"])
    if op == "ScaledTanh":
        curve = build.op("Tanh", build.op("Mul", x, parameters["beta"]))
        return build.op("Mul", curve, parameters["alpha"])
    return build.op(op, x, **parameters)


def _masks(node: ir.Node, build: NodeBuilder, steps: int) -> list[ir.Value | None]:
    """For each step, 1 for the sequences that reach it and 0 for the rest. None if all do."""
    lengths = operand(node, _LENGTHS)
    if lengths is None:
        return [None] * steps
    dtype = known(build.dtype).numpy()
    if (stored := constant_value(lengths)) is not None:
        reached = (stored.reshape(1, -1, 1) > step for step in range(steps))
        return [None if mask.all() else build.constant(mask, dtype) for mask in reached]
    column = build.reshape(build.op("Cast", lengths, to=build.dtype), [1, -1, 1])
    return [build.clip(build.op("Sub", column, step), 0, 1, dtype) for step in range(steps)]


@dataclass
class _Cell:
    """One direction. Each gate has products of its own, so that it gets a scale of its own."""

    node: ir.Node
    build: NodeBuilder
    direction: int
    steps: int
    activations: list[_Activation]

    def __post_init__(self) -> None:
        node, build = self.node, self.build
        self._attributes = attributes_of(node)
        weights, recurrent = (known(setting(node, index))[self.direction] for index in (1, 2))
        gates = len(recurrent) // recurrent.shape[1]
        self._dtype = weights.dtype
        given = setting(node, 3)
        biases = np.zeros(2 * len(weights)) if given is None else given[self.direction]
        outer, inner = biases.astype(np.float64).reshape(2, gates, -1)
        self._resets_last = node.op_type == "GRU" and self._attributes.get("linear_before_reset")
        self._reset_bias = inner[-1].copy()
        inner[-1] *= not self._resets_last
        self._recurrent = [self._constant(gate.T) for gate in np.split(recurrent, gates)]
        self._driven = [
            build.op("Add", build.op("MatMul", node.inputs[0], gate.T), bias)
            for gate, bias in zip(np.split(weights, gates), outer + inner, strict=True)
        ]

    def run(self, order: range, masks: list[ir.Value | None]) -> tuple[list[ir.Value], _State]:
        """The output of each step, in the order of time, and the last state."""
        cells: dict[str, Callable[..., list[ir.Value]]]
        cells = {"RNN": self._rnn, "GRU": self._gru, "LSTM": self._lstm}
        state = [self._initial(index) for index in range(1 + (self.node.op_type == "LSTM"))]
        outputs = {}
        for step in order:
            new = cells[self.node.op_type](step, *state)
            if (mask := masks[step]) is None:
                outputs[step], state = new[0], list(new)
                continue
            new = [self.build.op("Mul", part, mask) for part in new]
            rest = self.build.op("Sub", 1, mask) if any(state) else None
            kept = (self._product(part, rest) for part in state)
            outputs[step], state = new[0], list(map(self._sum, new, kept))
        return [outputs[step] for step in sorted(outputs)], state

    def _rnn(self, step: int, hidden: ir.Value | None) -> list[ir.Value]:
        return [self._gate(0, 0, step, self._recur(0, hidden))]

    def _gru(self, step: int, hidden: ir.Value | None) -> list[ir.Value]:
        build = self.build
        update, reset = (self._gate(gate, 0, step, self._recur(gate, hidden)) for gate in (0, 1))
        if self._resets_last:
            linear = self._sum(self._recur(2, hidden), self._constant(self._reset_bias))
            remembered = self._product(reset, linear)
        else:
            remembered = self._recur(2, self._product(reset, hidden))
        candidate = self._gate(2, 1, step, remembered)
        if hidden is None:
            return [build.op("Sub", candidate, build.op("Mul", update, candidate))]
        change = build.op("Mul", update, build.op("Sub", hidden, candidate))
        return [build.op("Add", candidate, change)]

    def _lstm(self, step: int, hidden: ir.Value | None, cell: ir.Value | None) -> list[ir.Value]:
        peepholes = setting(self.node, _PEEPHOLES)

        def gate(index: int, seen: ir.Value | None) -> ir.Value:
            peeped = None
            if peepholes is not None and seen is not None:
                weights = peepholes[self.direction].reshape(3, -1)[index]
                peeped = self.build.op("Mul", seen, weights)
            return self._gate(index, 0, step, self._recur(index, hidden), peeped)

        admit = gate(0, cell)
        is_coupled = self._attributes.get("input_forget")
        forget = self.build.op("Sub", 1, admit) if is_coupled else gate(2, cell)
        candidate = self._gate(3, 1, step, self._recur(3, hidden))
        cell = self._sum(self._product(admit, candidate), self._product(forget, cell))
        return [self.build.op("Mul", gate(1, cell), self.activations[2](cell)), cell]

    def _gate(self, gate: int, activation: int, step: int, *terms: ir.Value | None) -> ir.Value:
        driven = self._driven[gate]
        now = self.build.slice(driven, 0, step, step + 1) if self.steps > 1 else driven
        total = self._sum(now, *terms)
        if (bound := self._attributes.get("clip")) is not None:
            total = self.build.clip(total, -bound, bound, self._dtype)
        return self.activations[activation](total)

    def _initial(self, index: int) -> ir.Value | None:
        value = operand(self.node, _FIRST_STATE + index)
        if value is None:
            return None
        if (stored := constant_value(value)) is not None:
            return self._constant(stored[self.direction][None]) if stored.any() else None
        if self._attributes.get("direction") != "bidirectional":
            return value
        return self.build.slice(value, 0, self.direction, self.direction + 1)

    def _recur(self, gate: int, hidden: ir.Value | None) -> ir.Value | None:
        return hidden and self.build.op("MatMul", hidden, self._recurrent[gate])

    def _product(self, left: ir.Value | None, right: ir.Value | None) -> ir.Value | None:
        return left and right and self.build.op("Mul", left, right)

    def _sum(self, *terms: ir.Value | None) -> ir.Value:
        return reduce(partial(self.build.op, "Add"), filter(None, terms))

    def _constant(self, array: Array) -> ir.Value:
        return self.build.constant(np.ascontiguousarray(array), self._dtype)
