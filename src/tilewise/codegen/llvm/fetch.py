"""FETCH: an element from each lane's own address."""

from tilewise.codegen.llvm.builder import Function, memory_type
from tilewise.ir.dtypes import DType


def fetch(
    function: Function, dtype: DType, lanes: int, addresses: str, usual_step: int | None
) -> str:
    """In its type in memory. Where the addresses have their usual step, one load serves."""
    value, item, words = function.value, memory_type(dtype), f"<{lanes} x i64>"
    vector = f"<{lanes} x {item}>"
    first = value(f"extractelement {words} {addresses}, i32 0")

    def one() -> str:
        align = dtype.itemsize if function.module.machine.triple.startswith("nvptx") else 1
        address = value(f"inttoptr i64 {first} to ptr")
        if usual_step:
            return value(f"load {vector}, ptr {address}, align {align}")
        return function.splat(item, value(f"load {item}, ptr {address}, align {align}"), lanes)

    def each() -> str:
        pointers = value(f"inttoptr {words} {addresses} to <{lanes} x ptr>")
        suffix = {"float": "f32", "double": "f64"}.get(item, item)
        operands = [(f"<{lanes} x ptr>", pointers), (f"<{lanes} x i1>", "splat (i1 true)")]
        name = f"llvm.masked.gather.v{lanes}{suffix}.v{lanes}p0"
        return function.call_external(vector, name, [*operands, (vector, "poison")])

    if lanes == 1 or usual_step is None:
        return one() if lanes == 1 else each()
    steps = ", ".join(f"i64 {lane * usual_step}" for lane in range(lanes))
    usual = value(f"add {words} {function.splat('i64', first, lanes)}, <{steps}>")
    differ = value(f"icmp ne {words} {addresses}, {usual}")
    any_differs = value(
        f"icmp ne i{lanes} {value(f'bitcast <{lanes} x i1> {differ} to i{lanes}')}, 0"
    )
    ends: list[str] = []
    function.branch(
        any_differs,
        rarely=lambda: ends.append(f"[{each()}, %{function.block}]"),
        usually=lambda: ends.append(f"[{one()}, %{function.block}]"),
    )
    return value(f"phi {vector} {', '.join(ends)}")
