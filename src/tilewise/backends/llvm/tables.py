"""PICK: small constant tables stay in registers and are permuted. Others are read from memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from tilewise.backends.llvm.builder import Function

# Past this many registers, permutes and blends cost more than a load for each lane.
_MOST_REGISTERS = 4


def pick(function: Function, entries: Sequence[int], index: str, lanes: int, bits: int) -> str:
    """entries[index mod their number]. Both are integers of this many bits, 32 or 64."""
    if way := _way_in_registers(function, len(entries), lanes, bits):
        return way(_Picker(function, bits), entries, index, lanes)
    return _load_each(function, entries, index, lanes, bits)


def pick_row(
    function: Function, tables: Sequence[Sequence[int]], index: str, lanes: int, bits: int
) -> list[str]:
    """The same for each of the tables, whose entries at one index fill 16 bytes."""
    # Rows cost about half as much as single loads, so permutes stop paying at half the size.
    if lanes % len(tables) or _way_in_registers(function, 2 * len(tables[0]), lanes, bits):
        return [pick(function, entries, index, lanes, bits) for entries in tables]
    return _load_rows(_Picker(function, bits), tables, index, lanes)


def _way_in_registers(
    function: Function, count: int, lanes: int, bits: int
) -> Callable[..., str] | None:
    machine, table_bits = function.module.machine, bits * count
    ways = (
        (machine.has("avx512f") and table_bits <= 512 * _MOST_REGISTERS, 512, _avx512),
        (machine.has("avx2") and table_bits <= 256 * _MOST_REGISTERS, 256, _avx2),
        (machine.is_arm and table_bits <= 128 * _MOST_REGISTERS, 128, _neon),
    )
    for fits, register_bits, way in ways:
        if fits and lanes * bits % register_bits == 0:
            return way
    return None


def _literal(entries: Sequence[int], lanes: int, bits: int) -> str:
    """The entries, repeated to fill the lanes, so that the index's higher bits don't matter."""
    return f"<{', '.join(f'i{bits} {entries[lane % len(entries)]}' for lane in range(lanes))}>"


class _Picker:
    def __init__(self, function: Function, bits: int) -> None:
        self.function, self.bits = function, bits

    def type_(self, lanes: int) -> str:
        return f"<{lanes} x i{self.bits}>"

    def shuffle(self, a: str, b: str, lanes: int, order: Iterable[int]) -> str:
        places, type_ = list(order), self.type_(lanes)
        mask = f"<{len(places)} x i32> {_literal(places, len(places), 32)}"
        return self.function.value(f"shufflevector {type_} {a}, {type_} {b}, {mask}")

    def by_register(self, index: str, lanes: int, width: int, one: Callable[[str], str]) -> str:
        """Apply `one` to each `width` lanes."""
        if lanes == width:
            return one(index)
        half = lanes // 2
        parts = [self.shuffle(index, "poison", lanes, range(at, at + half)) for at in (0, half)]
        low, high = (self.by_register(part, half, width, one) for part in parts)
        return self.shuffle(low, high, half, range(lanes))

    def by_halves(
        self,
        entries: Sequence[int],
        most: int,
        lanes: int,
        permute: Callable[[Sequence[int], str], str],
        index: str,
    ) -> str:
        """A permute reaches `most` entries. Each higher bit of the index chooses by a blend."""
        if len(entries) <= most:
            return permute(entries, index)
        value, type_, half = self.function.value, self.type_(lanes), len(entries) // 2
        low, high = (
            self.by_halves(part, most, lanes, permute, index)
            for part in (entries[:half], entries[half:])
        )
        distance = self.bits - half.bit_length()
        in_sign = value(f"shl {type_} {index}, splat (i{self.bits} {distance})")
        is_high = value(f"icmp slt {type_} {in_sign}, zeroinitializer")
        return value(f"select <{lanes} x i1> {is_high}, {type_} {high}, {type_} {low}")

    def call(self, name: str, lanes: int, *operands: str) -> str:
        type_ = self.type_(lanes)
        return self.function.call_external(type_, name, [(type_, it) for it in operands])


def _avx512(picker: _Picker, entries: Sequence[int], index: str, lanes: int) -> str:
    bits, width = picker.bits, 512 // picker.bits
    of_one, of_two = ("si", "d") if bits == 32 else ("di", "q")

    def permute(part: Sequence[int], index: str) -> str:
        low = _literal(part, width, bits)
        if len(part) <= width:
            return picker.call(f"llvm.x86.avx512.permvar.{of_one}.512", width, low, index)
        high = _literal(part[width:], width, bits)
        return picker.call(f"llvm.x86.avx512.vpermi2var.{of_two}.512", width, low, index, high)

    one = partial(picker.by_halves, entries, 2 * width, width, permute)
    return picker.by_register(index, lanes, width, one)


def _avx2(picker: _Picker, entries: Sequence[int], index: str, lanes: int) -> str:
    if picker.bits == 64:
        width = min(lanes, 8)
        return picker.by_register(index, lanes, width, partial(_avx2_pairs, picker, entries, width))
    value = picker.function.value

    def permute(part: Sequence[int], index: str) -> str:
        table = _literal(part, 8, 32)
        if len(part) > 4:
            return picker.call("llvm.x86.avx2.permd", 8, table, index)
        # Staying within each half of the register is quicker.
        floats = ("<8 x float>", value(f"bitcast <8 x i32> {table} to <8 x float>"))
        picked = picker.function.call_external(
            "<8 x float>", "llvm.x86.avx.vpermilvar.ps.256", [floats, ("<8 x i32>", index)]
        )
        return value(f"bitcast <8 x float> {picked} to <8 x i32>")

    return picker.by_register(index, lanes, 8, partial(picker.by_halves, entries, 8, 8, permute))


def _avx2_pairs(picker: _Picker, entries: Sequence[int], lanes: int, index: str) -> str:
    """AVX2 permutes 32-bit words only, so each half of the entries is a table of its own."""
    value, words = picker.function.value, _Picker(picker.function, 32)
    wide, narrow = picker.type_(lanes), words.type_(2 * lanes)
    # In this order, neither packing nor unpacking crosses the middle of a register.
    order = [lane % lanes for lane in (0, 1, 4, 5, 2, 3, 6, 7)]
    as_words = value(f"bitcast {wide} {index} to {narrow}")
    packed = words.shuffle(as_words, "poison", 2 * lanes, (2 * lane for lane in order))
    halves = ([entry >> shift & 0xFFFFFFFF for entry in entries] for shift in (0, 32))
    low, high = (_avx2(words, it, packed, 8) if any(it) else "zeroinitializer" for it in halves)
    pairs = (order.index(lane) + half for lane in range(lanes) for half in (0, 8))
    return value(f"bitcast {narrow} {words.shuffle(low, high, 8, pairs)} to {wide}")


def _neon(picker: _Picker, entries: Sequence[int], index: str, lanes: int) -> str:
    """TBL picks bytes, from up to four registers."""
    function, bits = picker.function, picker.bits
    value, size, width = function.value, bits // 8, 128 // bits
    octets, row = _Picker(function, 8), "<16 x i8>"
    data = b"".join(entry.to_bytes(size, "little") for entry in entries)
    rows = [_literal(data[at : at + 16], 16, 8) for at in range(0, len(data), 16)]

    def one(index: str) -> str:
        as_bytes = value(f"bitcast {picker.type_(width)} {index} to {row}")
        lowest = octets.shuffle(as_bytes, "poison", 16, (at - at % size for at in range(16)))
        within = value(f"and {row} {lowest}, splat (i8 {len(entries) - 1})")
        starts = value(f"mul {row} {within}, splat (i8 {size})")
        places = value(f"add {row} {starts}, {_literal(range(size), 16, 8)}")
        picked = octets.call(f"llvm.aarch64.neon.tbl{len(rows)}.v16i8", 16, *rows, places)
        return value(f"bitcast {row} {picked} to {picker.type_(width)}")

    return picker.by_register(index, lanes, width, one)


def _addresses(
    function: Function, entries: Sequence[int], index: str, lanes: int, bits: int, width: int = 1
) -> Iterator[str]:
    """Of each lane's row, in a table in memory that has `width` entries to a row."""
    value, module, scalar = function.value, function.module, f"i{bits}"
    type_ = f"<{lanes} x {scalar}>"
    symbol = module.tables.setdefault((bits, *entries), f"@tilewise_table{len(module.tables)}")
    data = f"[{len(entries)} x {scalar}] [{_literal(entries, len(entries), bits)[1:-1]}]"
    module.preamble[f"{symbol} = private unnamed_addr constant {data}, align 64"] = None
    within = value(f"and {type_} {index}, splat ({scalar} {len(entries) // width - 1})")
    if width > 1:
        within = value(f"mul {type_} {within}, splat ({scalar} {width})")
    for lane in range(lanes):
        place = value(f"extractelement {type_} {within}, i32 {lane}")
        place = place if bits == 64 else value(f"zext i32 {place} to i64")
        yield function.element(scalar, symbol, place)


def _load_each(
    function: Function, entries: Sequence[int], index: str, lanes: int, bits: int
) -> str:
    """No gather: it is slower than this on Zen, and on Intel since the microcode for Downfall."""
    value, scalar, result = function.value, f"i{bits}", "poison"
    for lane, address in enumerate(_addresses(function, entries, index, lanes, bits)):
        entry = value(f"load {scalar}, ptr {address}")
        result = value(f"insertelement <{lanes} x {scalar}> {result}, {scalar} {entry}, i32 {lane}")
    return result


def _load_rows(
    picker: _Picker, tables: Sequence[Sequence[int]], index: str, lanes: int
) -> list[str]:
    """Each lane loads its row. Then every 16 bytes of the vectors are transposed, by zipping."""
    function, width = picker.function, len(tables)
    entries = [entry for row in zip(*tables, strict=True) for entry in row]
    rows = [
        function.value(f"load {picker.type_(width)}, ptr {address}, align 16")
        for address in _addresses(function, entries, index, lanes, picker.bits, width)
    ]

    def joined(parts: Sequence[str]) -> str:
        if (half := len(parts) // 2) == 0:
            return parts[0]
        low, high = joined(parts[:half]), joined(parts[half:])
        return picker.shuffle(low, high, half * width, range(len(parts) * width))

    def zipped(a: str, b: str, start: int) -> str:
        order = (at - at % width + start + at % width // 2 + at % 2 * lanes for at in range(lanes))
        return picker.shuffle(a, b, lanes, order)

    vectors, half = [joined(rows[at::width]) for at in range(width)], width // 2
    for _ in range(width.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [zipped(a, b, start) for a, b in pairs for start in (0, half)]
    return vectors
