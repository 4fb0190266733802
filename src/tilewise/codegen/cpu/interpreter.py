"""The native code that runs a driver, and shares the tiles of its parallel loops among threads.

Each thread has a range of tiles, so that it meets the same memory in call after call. One that is
done takes tiles from the others, so a thread that comes late, or never, costs nothing.
"""

from tilewise.codegen.cpu.driver import Instruction, Opcode
from tilewise.codegen.cpu.float_mode import default_float_mode
from tilewise.codegen.cpu.native import Record, Writer, pointer
from tilewise.codegen.llvm.builder import Function, Module
from tilewise.codegen.llvm.sizes import larger, operate, smaller
from tilewise.ir.size_operators import Operator

# What all threads know of one call. A thread's area has a `_RANGE`, its registers and its scratch.
CONTEXT = (
    "register_bytes",
    "scratch_register",
    "areas",
    "area_bytes",
    "threads",
    # The work that is worth a second thread. Each further one needs three times as much.
    "work_per_thread",
    # (first, stop, grain, function, context), as PyTorch's is. It may skip all but the first.
    "parallel_for",
    # The calling thread's, if it is to look for signals.
    "thread_state",
    "is_stopped",
    # Where `run_team` is, once a call has needed it.
    "run_team",
    *(f"padding{n}" for n in range(8)),
    "work_until_poll",
)
_RANGE = ("next", "stop")
# Two cache lines, since processors fetch them in pairs.
RANGE_BYTES = 128
_JOB = ("instruction", "registers", "context", "threads")
# Some tens of milliseconds. Each look takes the GIL, which may take five.
WORK_BETWEEN_POLLS = 2**32

_INSTRUCTION = f"[{len(Instruction._fields)} x i64]"
EXECUTE = "ptr %start, i64 %count, ptr %registers, ptr %context"


def add_interpreter(module: Module) -> None:
    """`@execute` returns false if a guard has failed, or a signal's handler has raised."""
    _add_execute(module)
    _add_tile(module)


def _saturated(function: Function, operator: Operator, first: str, second: str) -> str:
    """Broadcast arguments can ask for more bytes than 64 bits count, which must not look few."""
    operands = [("i64", first), ("i64", second)]
    if operator is Operator.ADD:
        return function.call_external("i64", "llvm.sadd.sat.i64", operands)
    if operator is Operator.MULTIPLY:
        return function.call_external("i64", "llvm.smul.fix.sat.i64", [*operands, ("i32", "0")])
    return operate(function, operator, first, second)


def _add_execute(module: Module) -> None:
    writer = Writer(module, f"i1 @execute({EXECUTE})")
    function, value = writer.function, writer.value
    stop = writer.element(_INSTRUCTION, "%start", "%count")
    cursor = function.reserve("ptr")
    writer.store("ptr", "%start", cursor)
    with writer.forever() as (again, _):
        instruction = writer.record(Instruction, writer.load("ptr", cursor))
        with writer.when(f"eq ptr {instruction.address}, {stop}"):
            writer.jump("ret i1 true")
        body, target = instruction.nth("1").address, instruction.target
        writer.store("ptr", body, cursor)
        first = writer.load("i64", "%registers", instruction.first)
        second = writer.load("i64", "%registers", instruction.second)
        labels = {int(opcode): function.fresh_name() for opcode in (*Operator, *Opcode)}
        cases = " ".join(f"i64 {opcode}, label %{label}" for opcode, label in labels.items())
        writer.do(f"switch i64 {instruction.opcode}, label %{labels[Opcode.CALL]} [{cases}]")

        for operator in Operator:
            function.start(labels[operator])
            writer.store("i64", _saturated(function, operator, first, second), "%registers", target)
            writer.do(again)
        for opcode, comparison in ((Opcode.WITHIN, "ugt"), (Opcode.OUTSIDE, "ule")):
            function.start(labels[opcode])
            above = value(f"sub i64 {value(f'sub i64 {first}, {second}')}, {target}")
            width = value(f"sub i64 {instruction.extra}, {target}")
            with writer.when(f"{comparison} i64 {above}, {width}"):
                writer.jump("ret i1 false")
            writer.do(again)

        function.start(labels[Opcode.CALL])
        arguments = f"ptr {instruction.pointer('extra')}"
        writer.call("void", instruction.pointer("target"), "ptr %registers", arguments)
        writer.do(again)

        function.start(labels[Opcode.SERIAL])
        length = instruction.extra
        writer.store("ptr", writer.element(_INSTRUCTION, body, length), cursor)
        with writer.loop(0, first) as index:
            writer.store("i64", index, "%registers", target)
            writer.call("i1", "@execute", f"ptr {body}, i64 {length}, ptr %registers, ptr %context")
        writer.do(again)

        function.start(labels[Opcode.REPEAT])
        length = instruction.extra
        writer.store("ptr", writer.element(_INSTRUCTION, body, length), cursor)
        with writer.loop(0, first) as index:
            writer.store("i64", index, "%registers", target)
            given = f"ptr {body}, i64 {length}, ptr %registers, ptr %context"
            with writer.when(f"eq i1 {writer.call('i1', '@execute', given)}, false"):
                with writer.when(f"ne i64 {writer.record(CONTEXT, '%context').is_stopped}, 0"):
                    writer.jump("ret i1 false")
                writer.jump(again)
        writer.do(again)

        for opcode in (Opcode.LOAD, Opcode.LOAD_BYTE, Opcode.STORE):
            function.start(labels[opcode])
            address = value(f"inttoptr i64 {first} to ptr")
            if opcode is Opcode.STORE:
                writer.store("i64", second, address)
            elif opcode is Opcode.LOAD:
                writer.store("i64", writer.load("i64", address), "%registers", target)
            else:
                byte = value(f"zext i8 {writer.load('i8', address)} to i64")
                writer.store("i64", byte, "%registers", target)
            writer.do(again)

        function.start(labels[Opcode.PARALLEL])
        writer.store("ptr", writer.element(_INSTRUCTION, body, instruction.extra), cursor)
        context = writer.record(CONTEXT, "%context")
        given = f"ptr {instruction.address}, ptr %registers, ptr %context"
        with writer.when(f"sgt i64 {context.threads}, 1"):
            writer.call("void", context.pointer("run_team"), given)
        with writer.when(f"sle i64 {context.threads}, 1"), writer.loop(0, first) as tile:
            goes_on = writer.call("i1", "@tile", given, f"i64 {tile}", "i1 true")
            with writer.when(f"eq i1 {goes_on}, false"):
                writer.jump("ret i1 false")
        with writer.when(f"ne i64 {context.is_stopped}, 0"):
            writer.jump("ret i1 false")
    writer.do("unreachable")


_TILE = "ptr %instruction, ptr %registers, ptr %context, i64 %tile, i1 %is_caller"


def _add_tile(module: Module) -> None:
    """Runs one tile, and returns whether the call goes on."""
    writer = Writer(module, f"i1 @tile({_TILE})")
    instruction = writer.record(Instruction, "%instruction")
    context = writer.record(CONTEXT, "%context")
    writer.store("i64", "%tile", "%registers", instruction.target)
    body = f"ptr {instruction.nth('1').address}, i64 {instruction.extra}"
    writer.call("i1", "@execute", body, "ptr %registers, ptr %context")
    with writer.when("eq i1 %is_caller, true"), writer.when(f"ne i64 {context.thread_state}, 0"):
        work = writer.load("i64", "%registers", instruction.second)
        context.set(work_until_poll=writer.value(f"sub i64 {context.work_until_poll}, {work}"))
        with writer.when(f"slt i64 {context.work_until_poll}, 0"):
            context.set(work_until_poll=WORK_BETWEEN_POLLS)
            writer.python("void", "PyEval_RestoreThread", f"ptr {context.pointer('thread_state')}")
            with writer.when(f"ne i32 {writer.python('i32', 'PyErr_CheckSignals')}, 0"):
                writer.atomic_store(1, context.at("is_stopped"))
            writer.python("ptr", "PyEval_SaveThread")
    is_stopped = writer.atomic_load(context.at("is_stopped"))
    writer.do(f"ret i1 {writer.value(f'icmp eq i64 {is_stopped}, 0')}")


def add_team(module: Module, tile_address: int) -> None:
    """`@run_team` runs a parallel loop on as many threads as its work is worth."""
    _add_share(module, pointer(tile_address))
    writer = Writer(module, "void @run_team(ptr %instruction, ptr %registers, ptr %context)")
    function, value = writer.function, writer.value
    instruction = writer.record(Instruction, "%instruction")
    context = writer.record(CONTEXT, "%context")
    tiles, each = (
        writer.load("i64", "%registers", n) for n in (instruction.first, instruction.second)
    )
    worth = value(f"udiv i64 {value(f'mul i64 {tiles}, {each}')}, {context.work_per_thread}")
    worth = smaller(function, worth, larger(function, value(f"udiv i64 {worth}, 3"), 2))
    threads = larger(
        function, smaller(function, smaller(function, worth, tiles), context.threads), 1
    )
    with writer.loop(0, threads) as number:
        ends = (number, value(f"add i64 {number}, 1"))
        first, stop = (value(f"udiv i64 {value(f'mul i64 {n}, {tiles}')}, {threads}") for n in ends)
        _area(writer, context, number).set(next=first, stop=stop)
    job = writer.record(_JOB)
    job.set("ptr", instruction="%instruction", registers="%registers", context="%context")
    job.set(threads=threads)
    with writer.when(f"eq i64 {threads}, 1"):
        writer.call("void", "@share", f"i64 0, i64 1, ptr {job.address}")
        writer.jump("ret void")
    arguments = f"i64 0, i64 {threads}, i64 1, ptr @share, ptr {job.address}"
    writer.call("void", context.pointer("parallel_for"), arguments)
    writer.do("ret void")


def _area(writer: Writer, context: Record, number: str) -> Record:
    offset = writer.value(f"mul i64 {number}, {context.area_bytes}")
    return writer.record(_RANGE, writer.element("i8", context.pointer("areas"), offset))


def _add_share(module: Module, run_tile: str) -> None:
    """One thread's part: its own tiles, and then whatever is left of the others'."""
    writer = Writer(module, "internal void @share(i64 %number, i64 %stop, ptr %job)")
    function, value, job = writer.function, writer.value, writer.record(_JOB, "%job")
    context = writer.record(CONTEXT, job.pointer("context"))
    registers = writer.element("i8", _area(writer, context, "%number").address, RANGE_BYTES)
    function.copy_bytes(registers, job.pointer("registers"), context.register_bytes)
    scratch = writer.element("i8", registers, context.register_bytes)
    writer.store("ptr", scratch, registers, context.scratch_register)
    given = f"ptr {job.pointer('instruction')}, ptr {registers}, ptr {context.address}"
    is_caller, threads = value("icmp eq i64 %number, 0"), job.threads
    with default_float_mode(function), writer.loop(0, threads) as turn:
        owner = value(f"urem i64 {value(f'add i64 %number, {turn}')}, {threads}")
        tiles = _area(writer, context, owner)
        with writer.forever() as (_, leave):
            # Only looking leaves the cache line with its owner.
            with writer.when(f"sge i64 {writer.atomic_load(tiles.at('next'))}, {tiles.stop}"):
                writer.jump(leave)
            tile = value(f"atomicrmw add ptr {tiles.at('next')}, i64 1 monotonic, align 8")
            with writer.when(f"sge i64 {tile}, {tiles.stop}"):
                writer.jump(leave)
            with writer.when(f"ne i64 {writer.atomic_load(context.at('is_stopped'))}, 0"):
                writer.jump(leave)
            writer.call("i1", run_tile, given, f"i64 {tile}", f"i1 {is_caller}")
    writer.do("ret void")
