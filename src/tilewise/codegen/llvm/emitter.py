"""Primitives to explicit LLVM vector instructions, for every back end.

No instruction carries a fast-math flag, so LLVM neither contracts nor reorders.
"""

import struct
from collections.abc import Callable, Iterable, Sequence

from tilewise.codegen.llvm.avx512 import shorthand
from tilewise.codegen.llvm.builder import Function, memory_type, scalar_type, vector_function
from tilewise.codegen.llvm.fetch import fetch
from tilewise.codegen.llvm.half import half_conversion
from tilewise.codegen.llvm.lookup import Lookup, prepare_lookup
from tilewise.codegen.llvm.tables import pick, pick_row
from tilewise.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS, DType
from tilewise.ir.graph import Graph
from tilewise.ir.node import CONSTANT, Node, constant_value
from tilewise.ir.primitives import SHORTHANDS, Column, Primitive

# For floats, signed integers, and unsigned integers or bool.
_INSTRUCTIONS: dict[str, tuple[str, str, str]] = {
    Primitive.ADD: ("fadd", "add", "add"),
    Primitive.SUBTRACT: ("fsub", "sub", "sub"),
    Primitive.MULTIPLY: ("fmul", "mul", "mul"),
    Primitive.DIVIDE: ("fdiv", "sdiv", "udiv"),
    Primitive.NEGATE: ("fneg", "", ""),
    Primitive.LESS: ("fcmp olt", "icmp slt", "icmp ult"),
    Primitive.LESS_EQUAL: ("fcmp ole", "icmp sle", "icmp ule"),
    Primitive.EQUAL: ("fcmp oeq", "icmp eq", "icmp eq"),
    Primitive.AND: ("", "and", "and"),
    Primitive.OR: ("", "or", "or"),
    Primitive.XOR: ("", "xor", "xor"),
    Primitive.SHIFT_LEFT: ("", "shl", "shl"),
    Primitive.SHIFT_RIGHT: ("", "ashr", "lshr"),
}
_INTRINSICS: dict[str, str] = {
    Primitive.FMA: "fma",
    Primitive.SQRT: "sqrt",
    Primitive.ABS: "fabs",
    Primitive.FLOOR: "floor",
    Primitive.CEIL: "ceil",
    Primitive.TRUNC: "trunc",
    Primitive.RINT: "rint",
}


class Emitter:
    """Emits each node as `unroll` independent vectors of `lanes` elements, interleaved."""

    def __init__(self, function: Function, lanes: int, unroll: int = 1) -> None:
        self.function = function
        self.lanes = lanes
        self.unroll = unroll
        self.values: dict[Node, list[str]] = {}
        self._tables: dict[Node, Lookup] = {}
        self._rows: dict[tuple[object, str], Callable[[int], str]] = {}

    def fork(self, unroll: int) -> "Emitter":
        """An emitter that knows the tables and the uniform values so far."""
        other = Emitter(self.function, self.lanes, unroll)
        other.values = {node: values[:1] * unroll for node, values in self.values.items()}
        other._tables = dict(self._tables)
        return other

    def forget_rows(self) -> None:
        """Call it where a branch starts or ends: the columns of a table share their reads."""
        self._rows.clear()

    def knows(self, node: Node) -> bool:
        return node in self.values or node in self._tables

    def vector(self, dtype: DType) -> str:
        return f"<{self.lanes} x {scalar_type(dtype)}>"

    def load(self, dtype: DType, address: str, align: int = 1) -> str:
        stored = f"<{self.lanes} x {memory_type(dtype)}>"
        loaded = self.function.value(f"load {stored}, ptr {address}, align {align}")
        return self.from_memory(dtype, loaded)

    def from_memory(self, dtype: DType, loaded: str) -> str:
        if dtype != BOOL:
            return loaded
        return self.function.value(f"icmp ne <{self.lanes} x i8> {loaded}, zeroinitializer")

    def store(self, dtype: DType, value: str, address: str, align: int = 1) -> None:
        stored = f"<{self.lanes} x {memory_type(dtype)}>"
        value = self.to_memory(dtype, value)
        self.function.do(f"store {stored} {value}, ptr {address}, align {align}")

    def to_memory(self, dtype: DType, value: str) -> str:
        if dtype != BOOL:
            return value
        return self.function.value(f"zext {self.vector(BOOL)} {value} to <{self.lanes} x i8>")

    def bind_table(self, node: Node, address: str) -> None:
        """Let an input be the table at this address. Call it outside the loop."""
        self._tables[node] = prepare_lookup(self.function, node.dtype, address, self.lanes)

    def emit(self, nodes: Iterable[Node]) -> None:
        """Emit those of the nodes, given arguments first, that have no value yet."""
        for node in nodes:
            if not self.knows(node):
                self.values[node] = self._emit_node(node)

    def result(self, graph: Graph, operands: Sequence[str]) -> str:
        """Emit a whole graph of one output, with an emitter that serves nothing else."""
        self.values.update(zip(graph.inputs, ([it] for it in operands), strict=True))
        self.emit(graph.nodes)
        return self.values[graph.outputs[0]][0]

    def _emit_node(self, node: Node) -> list[str]:
        if node.op == CONSTANT:
            return [f"splat ({scalar_type(node.dtype)} {_literal(node)})"] * self.unroll
        if node.op == Primitive.LOOKUP:
            table, index = node.args
            entries = map(self._tables[table], self.values[index])
            return [self.from_memory(node.dtype, entry) for entry in entries]
        operands = list(zip(*(self.values[arg] for arg in node.args), strict=True))
        if node.op == Primitive.RARE:
            return self._rare(node, operands)
        # Copies whose operands are the same, as uniform ones are, share one instruction.
        results = {each: self._instruction(node, each) for each in dict.fromkeys(operands or [()])}
        return [results[each] for each in operands or [()] * self.unroll]

    def _instruction(self, node: Node, operands: Sequence[str]) -> str:
        value = self.function.value
        if node.op == Primitive.CALL:
            return self._call(node.attribute, operands)
        source = node.args[0].dtype
        type_ = self.vector(source)
        if node.op in _INSTRUCTIONS:
            kind = 0 if source in FLOATS else 1 if source.kind == "i" else 2
            for condition in operands if source == BOOL else ():
                self.keep_apart(type_, condition)
            return value(f"{_INSTRUCTIONS[node.op][kind]} {type_} {', '.join(operands)}")
        if node.op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[node.op]}.v{self.lanes}f{8 * source.itemsize}"
            return self.function.call_external(type_, name, [(type_, it) for it in operands])
        if node.op in SHORTHANDS:
            return shorthand(self.function, self.lanes, node, operands)
        match node.op:
            case Primitive.SELECT:
                for condition in operands if node.dtype == BOOL else ():
                    self.keep_apart(type_, condition)
                return value(f"select {self._typed(node.args, operands)}")
            case Primitive.BITCAST:
                return value(f"bitcast {type_} {operands[0]} to {self.vector(node.dtype)}")
            case Primitive.CONVERT:
                return self._convert(operands[0], source, node.dtype)
            case Primitive.PICK:
                entry = self._pick(node.attribute, operands[0], 8 * source.itemsize)
                return value(f"bitcast {type_} {entry} to {self.vector(node.dtype)}")
            case Primitive.FETCH:
                addresses = value(f"add {type_} {', '.join(operands)}")
                loaded = fetch(self.function, node.dtype, self.lanes, addresses, node.attribute)
                return self.from_memory(node.dtype, loaded)
            case Primitive.HUB:
                return operands[0]
        raise AssertionError(f"{node} is not a primitive, or is an input with no value")

    def keep_apart(self, type_: str, condition: str) -> None:
        """On Arm, LLVM turns `a < c or b < c` into `fminnm(a, b) < c`, which a signalling NaN
        makes false. It leaves alone a comparison that has another use."""
        if self.function.module.machine.is_arm:
            self.function.module.preamble["declare void @llvm.fake.use(...)"] = None
            self.function.do(f"call void (...) @llvm.fake.use({type_} {condition})")

    def _pick(self, table: Column | tuple[int, ...], index: str, bits: int) -> str:
        if not isinstance(table, Column):
            return pick(self.function, table, index, self.lanes, bits)
        key = table.tables, index
        if key not in self._rows:
            self._rows[key] = pick_row(self.function, table.tables, index, self.lanes, bits)
        return self._rows[key](table.place)

    def _typed(self, nodes: Sequence[Node], values: Sequence[str]) -> str:
        pairs = zip(nodes, values, strict=True)
        return ", ".join(f"{self.vector(node.dtype)} {value}" for node, value in pairs)

    def _convert(self, operand: str, source: DType, result: DType) -> str:
        value = self.function.value
        before, after = self.vector(source), self.vector(result)
        if FLOAT16 in (source, result):
            return self._convert_half(operand, source, before, after)
        if before == after:
            return operand
        widens = source == BOOL or result.itemsize > source.itemsize
        if source in FLOATS and result in FLOATS:
            instruction = "fpext" if widens else "fptrunc"
        elif source in FLOATS:
            instruction = "fptosi" if result.kind == "i" else "fptoui"
        elif result in FLOATS:
            instruction = "sitofp" if source.kind == "i" else "uitofp"
        else:
            instruction = "trunc" if not widens else "sext" if source.kind == "i" else "zext"
        return value(f"{instruction} {before} {operand} to {after}")

    def _convert_half(self, operand: str, source: DType, before: str, after: str) -> str:
        value, machine = self.function.value, self.function.module.machine
        half, bits = f"<{self.lanes} x half>", f"<{self.lanes} x i32>"
        if not machine.converts_half:
            return Emitter(self.function, self.lanes).result(half_conversion(source), [operand])
        if source != FLOAT16:
            narrowed = value(f"fptrunc {before} {operand} to {half}")
            return value(f"bitcast {half} {narrowed} to {after}")
        wide = value(f"fpext {half} {value(f'bitcast {before} {operand} to {half}')} to {after}")
        if not machine.triple.startswith("nvptx"):
            return wide
        # A GPU widens every float16 NaN to a positive one, which copysign would show.
        wide = value(f"bitcast {after} {wide} to {bits}")
        spread = value(f"sext {before} {operand} to {bits}")
        sign = value(f"and {bits} {spread}, splat (i32 {-(2**31)})")
        return value(f"bitcast {bits} {value(f'or {bits} {wide}, {sign}')} to {after}")

    def _call(self, graph: Graph, operands: Sequence[str]) -> str:
        module = self.function.module
        result = self.vector(graph.outputs[0].dtype)
        key = (graph, self.lanes)
        if key not in module.subroutines:
            name = module.subroutines[key] = f"tilewise_subroutine{len(module.subroutines)}"
            parameters = [f"%argument{place}" for place in range(len(graph.inputs))]
            signature = f"{result} @{name}({self._typed(graph.inputs, parameters)})"
            callee = Emitter(vector_function(module, f"internal {signature}"), self.lanes)
            callee.function.do(f"ret {result} {callee.result(graph, parameters)}")
        arguments = self._typed(graph.inputs, operands)
        return self.function.value(f"call {result} @{module.subroutines[key]}({arguments})")

    def and_masks(self, conditions: Sequence[str], bits: int, mask: str | None = None) -> str:
        """Conditions as one vector of integers: as i1, LLVM would pack and unpack them."""
        type_ = f"<{self.lanes} x i{bits}>"
        for condition in conditions:
            wide = self.function.value(f"sext {self.vector(BOOL)} {condition} to {type_}")
            self.keep_apart(type_, wide)
            mask = wide if mask is None else self.function.value(f"and {type_} {mask}, {wide}")
        assert mask is not None
        return mask

    def has_clear_lane(self, mask: str, bits: int) -> str:
        value = self.function.value
        signs = value(f"icmp slt <{self.lanes} x i{bits}> {mask}, zeroinitializer")
        packed = value(f"bitcast {self.vector(BOOL)} {signs} to i{self.lanes}")
        return value(f"icmp ne i{self.lanes} {packed}, -1")

    def _rare(self, node: Node, operands: Sequence[Sequence[str]]) -> list[str]:
        """A vector with no ordinary lane skips the common path, which LLVM sinks to its one use."""
        if self.lanes == 1 or len(operands) > 1:
            return self._mend(node, operands)
        function, value = self.function, self.function.value
        [(ordinary, _, *arguments)] = operands
        packed = value(f"bitcast {self.vector(BOOL)} {ordinary} to i{self.lanes}")
        ends: list[str] = []

        def end(result: str) -> None:
            ends.append(f"[{result}, %{function.block}]")

        function.branch(
            value(f"icmp eq i{self.lanes} {packed}, 0"),
            rarely=lambda: end(self._call(node.attribute, arguments)),
            usually=lambda: end(*self._mend(node, operands)),
        )
        return [value(f"phi {self.vector(node.dtype)} {', '.join(ends)}")]

    def _mend(self, node: Node, operands: Sequence[Sequence[str]]) -> list[str]:
        function, value = self.function, self.function.value
        type_, flags, bits = self.vector(node.dtype), self.vector(BOOL), 8 * node.dtype.itemsize
        mask = self.and_masks([ordinary for ordinary, *_ in operands], bits)
        some_are_rare = self.has_clear_lane(mask, bits)

        common_block = function.block
        with function.when(some_are_rare, rarely=True):
            mended = []
            for ordinary, common, *arguments in operands:
                general = self._call(node.attribute, arguments)
                mended.append(
                    value(f"select {flags} {ordinary}, {type_} {common}, {type_} {general}")
                )
            rare_block = function.block
        return [
            value(f"phi {type_} [{common}, %{common_block}], [{other}, %{rare_block}]")
            for (_, common, *_), other in zip(operands, mended, strict=True)
        ]


def _literal(node: Node) -> str:
    if node.dtype in (FLOAT32, FLOAT64):
        # LLVM spells both as the bits of a double.
        return "0x" + struct.pack(">d", constant_value(node)).hex()
    return str(node.attribute)
