"""Writing LLVM IR as text, which is several times quicker than llvmlite's object builder."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from tilewise.codegen.llvm.machine import Machine
from tilewise.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType

_RARELY = ', !prof !{!"branch_weights", i32 1, i32 10000}'
# A module's first line may be one of these.
COMPILE_QUICKLY = "; Its code may be slow."
NO_LIFTING = "; Leave invariants in their loops."
_NAMED_TYPES = {FLOAT32: "float", FLOAT64: "double", BOOL: "i1"}


def scalar_type(dtype: DType) -> str:
    """16-bit floats are only ever moved and converted, so they travel as integers."""
    return _NAMED_TYPES.get(dtype) or f"i{8 * dtype.itemsize}"


def memory_type(dtype: DType) -> str:
    return "i8" if dtype == BOOL else scalar_type(dtype)


class Module:
    def __init__(self, machine: Machine, note: str = "") -> None:
        self.machine = machine
        # Declarations and global data, each once.
        self.preamble: dict[str, None] = {}
        self.functions: list[Function] = []
        self.subroutines: dict[Hashable, str] = {}
        self.tables: dict[Hashable, str] = {}
        self.note = note

    def text(self) -> str:
        return "\n".join(
            [self.note, *self.preamble, *(function.text() for function in self.functions)]
        )


class Function:
    """A function under construction. Values are the strings that name them."""

    def __init__(self, module: Module, header: str) -> None:
        self.module = module
        self.block = "entry"
        self._frame = [f"define {header} {{", "entry:"]
        self._lines: list[str] = []
        self._names = 0
        module.functions.append(self)

    def text(self) -> str:
        return "\n".join([*self._frame, *self._lines, "}"])

    def fresh_name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def value(self, instruction: str) -> str:
        name = f"%{self.fresh_name()}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def reserve(self, memory: str) -> str:
        """Room of a fixed size in the function's frame, however often this line runs."""
        name = f"%{self.fresh_name()}"
        self._frame.append(f"{name} = alloca {memory}")
        return name

    def start(self, block: str) -> None:
        self.block = block
        self._lines.append(f"{block}:")

    def call_external(self, result: str, name: str, arguments: Sequence[tuple[str, str]]) -> str:
        """Declare and call an intrinsic, on (type, value) pairs."""
        types = ", ".join(type_ for type_, _ in arguments)
        self.module.preamble[f"declare {result} @{name}({types})"] = None
        call = f"call {result} @{name}({', '.join(map(' '.join, arguments))})"
        if result == "void":
            self.do(call)
            return ""
        return self.value(call)

    def copy_bytes(self, destination: str, source: str, size: str | int) -> None:
        arguments = [("ptr", destination), ("ptr", source), ("i64", str(size)), ("i1", "false")]
        self.call_external("void", "llvm.memcpy.p0.p0.i64", arguments)

    def element(self, type_: str, base: str, index: str | int) -> str:
        """The address of base[index]."""
        return self.value(f"getelementptr {type_}, ptr {base}, i64 {index}")

    def load(self, type_: str, base: str, index: str | int = 0) -> str:
        return self.value(f"load {type_}, ptr {self.element(type_, base, index)}, align 1")

    def store(self, type_: str, value: str, base: str, index: str | int = 0) -> None:
        self.do(f"store {type_} {value}, ptr {self.element(type_, base, index)}, align 1")

    def splat(self, type_: str, scalar: str, lanes: int) -> str:
        vector = f"<{lanes} x {type_}>"
        first = self.value(f"insertelement {vector} poison, {type_} {scalar}, i32 0")
        return self.value(
            f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        )

    def branch(
        self, condition: str, *, rarely: Callable[[], None], usually: Callable[[], None]
    ) -> None:
        """if condition: rarely(), else: usually()"""
        then, otherwise, after = (self.fresh_name() for _ in range(3))
        self.do(f"br i1 {condition}, label %{then}, label %{otherwise}{_RARELY}")
        for block, write in ((otherwise, usually), (then, rarely)):
            self.start(block)
            write()
            self.do(f"br label %{after}")
        self.start(after)

    @contextmanager
    def when(self, condition: str, *, rarely: bool = False) -> Iterator[None]:
        then, after = self.fresh_name(), self.fresh_name()
        weights = _RARELY if rarely else ""
        self.do(f"br i1 {condition}, label %{then}, label %{after}{weights}")
        self.start(then)
        yield
        self.do(f"br label %{after}")
        self.start(after)

    @contextmanager
    def loop(self, start: str | int, stop: str | int, step: str | int = 1) -> Iterator[str]:
        """for index in range(start, stop, step), on 64-bit integers."""
        with self.when(self.value(f"icmp slt i64 {start}, {stop}")):
            before = self.block
            body, latch, done, following = (self.fresh_name() for _ in range(4))
            self.do(f"br label %{body}")
            self.start(body)
            index = self.value(f"phi i64 [{start}, %{before}], [%{following}, %{latch}]")
            yield index
            self.do(f"br label %{latch}")
            self.start(latch)
            self.do(f"%{following} = add nsw i64 {index}, {step}")
            again = self.value(f"icmp slt i64 %{following}, {stop}")
            self.do(f"br i1 {again}, label %{body}, label %{done}")
            self.start(done)


def vector_function(module: Module, signature: str) -> Function:
    """LLVM would spill wide vectors across cache lines, which can halve a long loop's speed."""
    machine = module.machine
    aligned = f"alignstack({machine.tuning.vector_bytes})" if machine.is_x86 else ""
    return Function(module, f"{signature} noinline nounwind {aligned}")
