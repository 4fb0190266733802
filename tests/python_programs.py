"""Random Python functions with state, side effects, branches, containers and unfusable calls.

All values are small whole numbers, so that no result is rounded, and a kernel must give the very
same as its function. `differences` calls both several times, in worlds that change alike.
"""

import io
import random
import re
import textwrap
import warnings
from types import SimpleNamespace

import numpy as np

import tilewise as tw

_PRELUDE = """
import functools, math
from collections import namedtuple
Pair = namedtuple("Pair", "first second")

class Model:
    offset = 1
    def __init__(self, weights):
        self.weights, self.gain, self.last, self.calls = weights, 2, None, 0
    @property
    def doubled(self):
        return self.gain * 2
    def apply(self, v):
        return v * self.gain + self.offset
    def keep(self, v):
        self.last = v
        self.calls += 1

def helper(v, k=2, *, by=None):
    return v * k + dt if by is None else v - by

def bump(v):
    v += 1
    return v

def outside(v):
    locals()
    W[0] += 1
    return v if type(v) is np.ndarray else -v

@functools.singledispatch
def dispatched(v):
    return v - 1

@dispatched.register
def _(v: np.ndarray):
    return v + 1

def counter():
    count = 0
    def step():
        nonlocal count
        count += 1
        return count
    return step

tick = counter()
"""

# A and B are arrays of the whole shape, V is the new one, N a number, and I a pair of slices.
_VALUES = """
A + B; A - N; (A * B) % 5; -A; abs(A); np.maximum(A, B); np.where(A > N, A, B); A.copy(); A // 2
np.clip(A, -2, N + 5); A * (B > 0); A + A.max(axis=0); A - A.sum(-1, keepdims=True) % 3; A; A[:]
A[::-1]; A[:, ::-1]; A.T.T; A.reshape(-1).reshape(A.shape); np.asarray(A); np.ascontiguousarray(A)
A.astype(np.float32); A.astype(np.int64); np.asarray(A, float); A.astype(A.dtype, copy=False)
np.roll(A, 1, 0); np.concatenate([A[1:], B[:1]]); np.zeros_like(A); np.ones(A.shape); A + W[0]
np.sort(A, axis=0); np.cumsum(A, 1) % 4; (A @ B.T @ np.ones(A.shape)) % 3
np.fft.fft(A).real.round(); (A * 1j).imag; A[np.arange(len(A))[::-1]]; helper(A); helper(A, N, by=B)
model.apply(A); W; W + A; model.weights; table["array"]; arrays[0] + arrays[-1]; outside(A)
dispatched(A); bump(A + 0); A + rng.integers(0, 3, A.shape); np.max([A, B], axis=0); sum([A, B, N])
np.pad(A, 1)[1:-1, 2:]; A if A.sum() > 0 else B; A if flag else -B
A + 1 if type(A) is np.ndarray else A; np.array(A.tolist()); A + 1 if A is B else A - 1
A + isinstance(N, float); A + hasattr(N, "__len__"); np.asfortranarray(A); (A.T + 1).T
np.broadcast_to(A[0], A.shape); A + np.arange(A.shape[1]) % 3; A + np.isin(B, [1, 2])
np.stack([row + 1 for row in A]); (lambda v: v + B)(A); Pair(A, B + 1).second; A + len(str(N))
{"a": A, "b": B}.get(mode, B); np.add(A, B, dtype=np.float64); A ** 2 % 7; A + A[0, 1]; box["x"]
A + (A @ B[0])[:, None] % 3; (A[:, :2] + 1).dot(B[:2]) % 5; A + np.einsum("ij,ij->j", A, B) % 3
A + np.convolve(B[0], [1, 2], "same"); np.where(A > 2, np.exp2(B.clip(0, 3) * 1.0), A)
box["y"] + 1; A * (1 - dt / 2); A + np.allclose(A, B); A + sum(v is A for v in box.values())
"""
# These read sizes. Some fail, or take another path, at some sizes.
_SIZED_VALUES = """
np.concatenate([A[..., A.shape[-1] // 2:] * 2, -B[..., :A.shape[-1] // 2]], -1)
np.stack([A[:, ::2] + 1, B[:, 1::2]], -1).reshape(A.shape); A + LONG[:len(A), :B.shape[1]]
A * LONG[n:n + len(A), :1]; (A + 1).reshape(len(A), 2, -1)[:, ::-1].reshape(A.shape)
A - A.sum(-1, keepdims=True) // A.shape[-1]; A + np.arange(len(A))[:, None]; A + A[len(A) // 2]
np.roll(A * 2, len(B) // 3, 0); A + A[n, -n]; (A * 2)[::-1][:len(B)]; A + np.eye(*A.shape)
A if len(A) > 6 else -A; A + np.tile(B[:1], (len(A), 1)); np.pad(A[n:], ((0, n), (0, 0)))
np.diff(A, axis=0, prepend=B[:1]); A + (B * 2)[:3].sum(0); A + (B + 1)[4:]
np.hstack(np.split(A + 1, 2, 1)[::-1]); np.vstack(np.array_split(A * 2, 3)[::-1]); A + A.size % 4
(A * 2).T.reshape(A.shape); A.ravel()[::-1].reshape(A.shape); A + B.T; np.full(A.shape, N)
A + np.repeat(B[:, ::2], 2, 1)[:, :A.shape[1]]; A + np.sort(B, 0)[:, :1] @ A[:1]; np.tril(A)
sum(A[i] for i in range(len(A))) + B; A + np.zeros((len(A) - 4, 1)).sum(); (A + 1)[-len(A):]
A + (B - 1)[:, 5:7].max(); A + (A[:, 0] * 2) @ B[:7] % 3; A + np.correlate(B[0], A[1:, 0], "same")
A[:, :-n].reshape(-1)[:1] + B; A + np.linspace(0, len(A) - 1, len(A))[:, None].round()
"""
_SIZED_STATEMENTS = """
A[:, ::2] = B[:, 1::2]; A[:len(A) // 2] += B[-(len(A) // 2):]; A[:3] = A[-3:] + 1; A[n:] *= -1
A[:4] += 1; A[-4:] -= B[:4]; A[len(A) - 1] = N; A[:, A.shape[1] // 2] = A[:, 0] * 2; A[5:] + B[:3]
A[4:] += B[:1]; A[:1] += B[4:]; A[:, :4].reshape(-1)[1] = 3; A[6]; extra.append((A + 1)[:, n:])
extra.append((A * 2)[:, :5].reshape(-1)); extra.append(np.ascontiguousarray(A[:, :5]))
extra.append(A[3:].T + B[3:].T); extra.append(np.size(A[1::2], 0)); extra.append(A[:5] @ B[:5].T)
"""
_NUMBERS = """
1; 2; -1; 3.0; n; n + 1; dt; dt * 2; cfg.rate; model.doubled; table["k"]; tick(); calls; len(log)
len(A); A.shape[1] % 3; float(A[0, 0]); int(A.max()); math.floor(dt); rng.integers(3); A.min()
6 // n; table.get(mode, 2); max(n, dt); steps[n % 2]; np.float32(dt); W[0, 0]; box.get("k", 1)
A.ndim
"""
_STATEMENTS = """
A += B; A -= N; A[1, 2] += 1; A[0][1] = A[2, 0]; A *= -1; A[I] = N; A[I] = B[I]; A[I] += B[I] + 1
A[0] = B[1]; A[1:] = A[:-1] + 1; A[A > N] = 0; A[B > 0] = B[B > 0] + 1; A[B < 0] *= -1
np.add(A, B, out=A); A[...] = B; A.fill(N); np.negative(B, out=A, where=B > 1)
np.copyto(A, B, where=B > 0); A[0, 1] = N; A.T[0] = 1; A.sort(); A.reshape(-1)[::3] = 2
A[[0, 2]] = 1; A[B[:, 0] > 0, 1] = 0; bump(A); np.putmask(A, B > 0, B[0]); calls += 1
total = total + A.sum(); log.append(A); log.append((N, A.sum())); log.append([A, N]); model.keep(A)
model.weights += 1; cfg.rate = N; table["k"] = N; table["array"] = A + 1; dt = 2; box["x"] += 1
box["k"] = N; arrays[0] = A * 2; print(A.sum(), file=sink); W = A - 1; outside(A)
assert A.max() < 9, "large"; np.max(A[A > 3]); A[7, 99]; A + np.ones(99)
log.extend(v for v in (A, N)); extra.append(A[B > 1].sum()); extra.append(A[B > 1])
extra.append(A[I]); extra.append(A.shape); extra.append(A.dtype); extra.append(A[0, 0])
extra.append(N); extra.append(None); log.append(extra); extra += list(steps); extra += log[:1]
table["own"] = extra; log.append(Pair(A, extra)); box["y"] *= 2; box["y"][0] = A[1]
"""
_RESULTS = [
    "A",
    "A, B",
    "[A, None, N]",
    "{'a': A, 'rest': extra}",
    "None",
    "A[I], A",
    "Pair(A, N)",
    "A.sum()",
]
_SLICES = ["1:", ":-1", "::2", "1:3, ::-1", ":, 1", "..., :2", "2"]


def _options(text):
    return [option.strip() for option in text.strip().replace("\n", ";").split(";")]


class _Writer:
    def __init__(self, seed, reads_sizes):
        self.rng, self.arrays = random.Random(seed), ["x", "y"]
        self.values = _VALUES + _SIZED_VALUES.lstrip() * 3 * reads_sizes
        self.statements = _STATEMENTS + _SIZED_STATEMENTS.lstrip() * 3 * reads_sizes
        # Half of the programs are pure, so that replays are tested as much as recordings.
        banned = "log tick rng calls total keep outside print dispatched rate table arrays dt box W"
        self.banned = banned.split() if seed % 2 or reads_sizes else []

    def pick(self, text, writes=False):
        pure = self.banned if writes else self.banned[:8]
        options = [one for one in _options(text) if not any(word in one for word in pure)]
        return self.filled(self.rng.choice(options))

    def filled(self, text):
        names = {name: self.rng.choice(self.arrays[-3:] + self.arrays) for name in "AB"}
        names["I"] = self.rng.choice(_SLICES)
        pieces = []
        for word in re.split(r"(\b[ABIN]\b)", text):
            pieces.append(f"({self.pick(_NUMBERS)})" if word == "N" else names.get(word, word))
        return "".join(pieces)

    def statement(self, depth=0):
        choice = self.rng.random()
        if choice < 0.45 and not depth:
            line = f"v{len(self.arrays)} = {self.pick(self.values)}"
            self.arrays.append(f"v{len(self.arrays)}")
            return line
        if choice < 0.55:
            return f"{self.rng.choice(self.arrays)} = {self.pick(self.values)}"
        if choice < 0.85 or depth:
            return self.pick(self.statements, writes=True)
        body = textwrap.indent("\n".join(self.statement(1) for _ in range(2)), "    ")
        head = self.rng.choice(
            [
                "if flag:",
                "if (A > N).any():",
                "for _ in range(n):",
                "try:",
                "if mode == 'a':",
                "with np.errstate(all='ignore'):",
            ]
        )
        tail = (
            "\nexcept Exception as error:\n    extra.append(repr(error))" if head == "try:" else ""
        )
        return f"{self.filled(head)}\n{body}{tail}"

    def source(self):
        lines = ["global calls, total, dt, W", "extra = []"]
        # After a side effect, the plain function can no longer hide a fault.
        # After the second, real arrays and proxies meet.
        lines += [] if self.banned else self.rng.choice([[], ["calls += 1"], ["log.append([x])"]])
        lines += [self.statement() for _ in range(self.rng.randint(2, 9))]
        lines.append(f"return {self.filled(self.rng.choice(_RESULTS))}")
        return "def program(x, y, n, box, flag=False, mode='a'):\n" + textwrap.indent(
            "\n".join(lines), "    "
        )


class _World:
    def __init__(self, source, seed, shape):
        self.rng, self.seed, self.shape = np.random.default_rng(seed), seed, shape
        self.space = {"np": np, "__name__": "program", "sink": io.StringIO()}
        exec(_PRELUDE + source, self.space)
        self.space.update(
            dt=1.0, calls=0, total=0, log=[], W=self.array(), steps=(1, 2),
            cfg=SimpleNamespace(rate=2), table={"k": 3, "array": self.array()},
            arrays=[self.array(), self.array()], rng=np.random.default_rng(seed),
            model=self.space["Model"](self.array()),
            LONG=np.arange(108.0).reshape(12, 9) % 5,
        )  # fmt: skip
        self.varying = [(True, False), (False, True), (True, True)][seed % 3]
        self.has_gaps = seed % 5 == 0

    def array(self, dtype="f8"):
        return self.rng.integers(-3, 4, self.shape).astype(dtype)

    def resize(self):
        """One size or both change, and so do the captured arrays. Tiny sizes are rare."""
        rng, space = self.rng, self.space
        drawn = [int(rng.integers(3, 11) if rng.integers(12) else rng.integers(3)) for _ in "ab"]
        self.shape = tuple(np.where(self.varying, drawn, self.shape).tolist())
        space["W"], space["table"]["array"] = self.array(), self.array()
        space["arrays"], space["model"].weights = [self.array(), self.array()], self.array()

    def arguments(self, resizes):
        """Mostly alike from call to call, so that what is replayed meets changed values."""
        rng, space = self.rng, self.space
        if resizes:
            self.resize()
            if rng.integers(8):  # Or few calls would differ in their sizes alone.
                rng = np.random.default_rng(self.seed)
        x = self.array(rng.choice(["f8"] * 8 + ["f4", "i8"]))
        if resizes and self.has_gaps:
            x = np.pad(x, [(0, 0), (0, max(0, 9 - x.shape[1]))])[:, : x.shape[1]]
        y = [x, x[::-1], space["W"], np.asfortranarray(self.array()), *[self.array()] * 10][
            rng.integers(14)
        ]
        change = rng.integers(12)
        if change == 0:
            space["dt"] = float(rng.integers(1, 4))
        elif change == 1:
            space["W"], space["table"]["k"] = self.array(), int(rng.integers(3))
        elif change == 2:
            space["cfg"].rate, space["model"].gain = 1.0, int(rng.integers(3))
        elif change == 3:
            space["Model"].offset, space["helper"].__defaults__ = 2, (3,)
        named = [{}, {}, {}, {}, {"flag": True}, {"mode": "b"}][rng.integers(6)]
        box = {"x": self.array()}
        box["y"] = [box["x"], x, *[self.array()] * 6][rng.integers(8)]
        return (x, y, int(rng.choice([2, 2, 2, 1, 3, 0])), box), named

    def after(self, function, resizes):
        arguments, named = self.arguments(resizes)
        try:
            result = function(*arguments, **named)
        except Exception as error:
            result = ("raised", type(error).__name__, str(error))
        names = ("dt", "calls", "total", "log", "W", "table", "arrays")
        state = [self.space[name] for name in names] + [
            vars(self.space[name]) for name in ("cfg", "model")
        ]
        arrays = []
        described = _described([result, arguments, state, self.space["sink"].getvalue()], arrays)
        latest = arrays[:14]
        sharing = [
            [(one is other, np.shares_memory(one, other)) for other in latest] for one in latest
        ]
        return described, sharing


def _described(value, arrays, depth=0):
    kind = type(value)
    if kind is np.ndarray:
        arrays.append(value)
        order = np.argsort(
            [-abs(n) for n, size in zip(value.strides, value.shape, strict=True) if size > 1],
            kind="stable",
        )
        return (
            value.dtype.name,
            value.shape,
            order.tolist(),
            value.flags.writeable,
            (value + 0).tobytes(),
        )
    if issubclass(kind, list | tuple | dict):
        items = value.items() if kind is dict else value
        return kind.__name__, [_described(item, arrays, depth + 1) for item in items if depth < 9]
    return kind.__name__, repr(value + 0 if issubclass(kind, float | np.floating) else value)


def differences(seed, shape=(4, 5), calls=7, resizes=False, **options):
    """None, or the source of a program whose kernel differs from it, and the first difference.

    If it `resizes`, the program is pure and reads sizes, and each call has sizes of its own.
    """
    source = _Writer(seed, resizes).source()
    plain, fused = _World(source, seed, shape), _World(source, seed, shape)
    kernel = tw.kernel(fused.space["program"], **options)
    for call in range(calls):
        with warnings.catch_warnings(action="ignore"):
            wanted = plain.after(plain.space["program"], resizes)
            found = fused.after(kernel, resizes)
        if wanted != found:
            return f"{source}\ncall {call}: {_first_difference(wanted, found)}"
    return None


def _first_difference(wanted, found, path=()):
    if type(wanted) is type(found) and type(wanted) in (list, tuple) and len(wanted) == len(found):
        place = next(
            n for n, pair in enumerate(zip(wanted, found, strict=True)) if pair[0] != pair[1]
        )
        if type(wanted[place]) in (list, tuple):
            return _first_difference(wanted[place], found[place], (*path, place))
    return f"at {path}, {str(wanted)[:300]} became {str(found)[:300]}"
