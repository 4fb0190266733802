"""PICK: small constant tables stay in registers and are permuted. Others are read from memory."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from tilewise.codegen.llvm.builder import Function

# Past this many registers, permutes and blends cost more than a load for each lane.
_MOST_REGISTERS = 4
# Shuffles are cheapest within so many bits of a register, and a row is read so many at a time.
_BLOCK = 128


def pick(function: Function, entries: Sequence[int], index: str, lanes: int, bits: int) -> str:
    """entries[index mod their number]. Both are integers of this many bits, 32 or 64."""
    if way := _way_in_registers(function, len(entries), lanes, bits):
        return way(_Picker(function, bits), entries, index, lanes)
    return _load_each(function, entries, index, lanes, bits)


def pick_row(
    function: Function, tables: Sequence[Sequence[int]], index: str, lanes: int, bits: int
) -> Callable[[int], str]:
    """The same for several tables, each of which is picked from when its number is asked for."""
    # Rows cost about half as much as single loads, but only AVX-512 permutes two registers at once.
    count = len(tables[0]) * (1 if function.module.machine.has("avx512f") else 2)
    if lanes * bits < _BLOCK or _way_in_registers(function, count, lanes, bits):
        return lambda place: pick(function, tables[place], index, lanes, bits)
    return _TransposedRows(_Picker(function, bits), tables, index, lanes).column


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


def _stored(function: Function, entries: Sequence[int], bits: int) -> str:
    """The name of a table in memory."""
    module, key = function.module, (bits, *entries)
    if key not in module.tables:
        symbol = module.tables[key] = f"@tilewise_table{len(module.tables)}"
        data = f"[{len(entries)} x i{bits}] [{_literal(entries, len(entries), bits)[1:-1]}]"
        module.preamble[f"{symbol} = private unnamed_addr constant {data}, align 64"] = None
    return module.tables[key]


def _offsets(
    function: Function, index: str, lanes: int, bits: int, count: int, stride: int = 1
) -> list[str]:
    """Each lane's index, mod `count` and times `stride`, as a 64-bit integer."""
    value, type_ = function.value, f"<{lanes} x i{bits}>"
    within = value(f"and {type_} {index}, splat (i{bits} {count - 1})")
    if stride > 1:
        within = value(f"mul {type_} {within}, splat (i{bits} {stride})")
    places = [value(f"extractelement {type_} {within}, i32 {lane}") for lane in range(lanes)]
    return places if bits == 64 else [value(f"zext i32 {place} to i64") for place in places]


def _load_each(
    function: Function, entries: Sequence[int], index: str, lanes: int, bits: int
) -> str:
    """No gather: it is slower than this on Zen, and on Intel since the microcode for Downfall."""
    value, scalar, result = function.value, f"i{bits}", "poison"
    table = _stored(function, entries, bits)
    for lane, offset in enumerate(_offsets(function, index, lanes, bits, len(entries))):
        entry = value(f"load {scalar}, ptr {function.element(scalar, table, offset)}")
        result = value(f"insertelement <{lanes} x {scalar}> {result}, {scalar} {entry}, i32 {lane}")
    return result


class _TransposedRows:
    """Each lane loads a part of its row. Then every block of the vectors is transposed.

    Each part is a table of its own, or LLVM would load whole rows at once and run out of registers.
    """

    def __init__(
        self, picker: _Picker, tables: Sequence[Sequence[int]], index: str, lanes: int
    ) -> None:
        function, bits = picker.function, picker.bits
        self._picker, self._tables, self._lanes = picker, tables, lanes
        # With AVX-512, loading two blocks and parting them afterwards takes fewer instructions.
        self._blocks = 2 if function.module.machine.has("avx512f") and lanes * bits >= 512 else 1
        self._width = _BLOCK // bits
        stride = self._blocks * _BLOCK // 8
        self._offsets = _offsets(function, index, lanes, bits, len(tables[0]), stride)
        self._parts: dict[int, list[str]] = {}

    def column(self, place: int) -> str:
        within = place % (self._blocks * self._width)
        if (start := place - within) not in self._parts:
            self._parts[start] = self._read(start)
        return self._parts[start][within]

    def _read(self, start: int) -> list[str]:
        picker, lanes, width = self._picker, self._lanes, self._width
        function, length = picker.function, self._blocks * width
        tables = [self._tables[at % len(self._tables)] for at in range(start, start + length)]
        entries = [entry for row in zip(*tables, strict=True) for entry in row]
        table = _stored(function, entries, picker.bits)
        starts = (function.element("i8", table, offset) for offset in self._offsets)
        rows = [function.value(f"load {picker.type_(length)}, ptr {it}, align 16") for it in starts]

        def joined(parts: Sequence[str]) -> str:
            if (half := len(parts) // 2) == 0:
                return parts[0]
            low, high = joined(parts[:half]), joined(parts[half:])
            return picker.shuffle(low, high, half * length, range(len(parts) * length))

        def block_of_each(vector: str, block: int) -> str:
            order = (at // width * length + block * width + at % width for at in range(lanes))
            return picker.shuffle(vector, "poison", self._blocks * lanes, order)

        vectors = [joined(rows[at::width]) for at in range(width)]
        blocks = ([block_of_each(it, block) for it in vectors] for block in range(self._blocks))
        return [column for block in blocks for column in self._transposed(block)]

    def _transposed(self, vectors: list[str]) -> list[str]:
        lanes, width, half = self._lanes, self._width, self._width // 2

        def zipped(a: str, b: str, start: int) -> str:
            places = (at - at % width + at % width // 2 + at % 2 * lanes for at in range(lanes))
            return self._picker.shuffle(a, b, lanes, (start + it for it in places))

        for _ in range(width.bit_length() - 1):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [zipped(a, b, start) for a, b in pairs for start in (0, half)]
        return vectors
