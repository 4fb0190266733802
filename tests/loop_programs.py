"""Random functions that are mostly a loop, and a comparison of their kernels with them."""

import copy
import math
import random
import warnings

import numpy as np

import tilewise as tw

_ARRAYS = ("a", "b", "c", "d")
# Capitals are arrays, E an expression of them, and R a row of `table`.
_EXPRESSIONS = (
    *("A * 0.5 + B * 0.25", "A - 0.5 * B", "np.maximum(A, B) * 0.75", "A * rate + R", "A.copy()"),
    *("A / (1 + np.abs(B).max())", "np.roll(A, 1) * 0.5", "A * 0.5 + t", "A * 0.5 + i", "R * 1"),
    *("A * 0.5 + SHARED", "np.where(A > B, B, A * 0.5)", "A[::-1] * 0.5", "helper(A, B)"),
    *(
        "A * 0.5 + s",
        "A[(B > 0.5) * (n + 1)]",
        "np.cumsum(A) / len(A)",
        "A * (A @ B > 1)",
        "np.roll(A, i)",
        "A * 0.5 + box[0]",
        "np.sort(A)",
        "A * 0.5 + table[i % 3, 1]",
    ),
)
_ROWS = ("table[i]", "table[i + 1]", "table[i - 1]", "table[0]", "table[5]", "table[-1 - i]")
_STATEMENTS = (
    *("A = E", "A = E", "A = E", "A[:] = E", "A += 0.25 * (E)", "A *= 0.5", "R = E", "R *= 0.5"),
    *("A, B = B, A", "A, B, C = B, C, A", "A = B", "A = R", "A = B[::-1]", "A[0] = B[-1]"),
    *("A[1:-1] = 0.25 * (B[2:] + C[:-2])", "A[1:] = B[:-1]", "A[i % 4] += t", "A[:2] = 0"),
    *("t += 0.125", "t = 0.5 * t + rate", "s = A.max() * 0.25", "s = s * 0.5 + A[1]", "n += 1"),
    *("box[0] = E", "box = [E, box[0]]", "box.reverse()", "log.append(t)", "seen.append(A[0])"),
    *(
        "table[i, :i % 5] = s",
        "table[: i + 1, 0] *= 0.5",
        "A[A > 1] = 0.5",
        "A[:i] *= 0.5",
        "A[i:] = B[i:] * 0.5",
        "s = table[:i, 1] @ table[:i, 0] / 40",
        "table[i::3, 2] = s",
        "table[i:-3, 1] = table[i + 1 : -2, 0][::-1] * 0.5",
        "table[i - 2 : i + 1] *= 0.5",
        "t = math.cos(s)",
    ),
    *(
        "log.append((t, A[0]))",
        "log.append(E)",
        "log.append(A)",
        "n += len(log)",
        "t = float(A[2])",
    ),
    *(
        "A[:3] = np.linalg.solve(2 * np.eye(3), B[:3])",
        "A[-1] = 0.5",
        "A[1:] *= B[0] / (1 + abs(B[0]))",
    ),
)
_CONDITIONS = (
    *("i % 2", "i % 7 == 3", "i > 12", "A[0] > B[1]", "A.sum() < 1", "t > 2", "s < 0.01", "n == 9"),
)
_EXITS = ("break", "continue", "return a, b, n", "raise ValueError(n)")
_HEADS = (
    *("for i in range(steps):", "for i in range(steps):", "for i in range(1, 30):"),
    *("for i in range(steps - 1, -1, -1):", "for i in range(2, steps, 2):"),
    *("for i in reversed(range(steps)):", "for i, d in enumerate(table[:-2] * 0.5):"),
    *("for i, c in zip(range(steps), table):", "for d in table[:steps]:"),
    *("while i < steps:", "while i < 25 and np.abs(a).max() > 0.01:", "while i < steps and t < 3:"),
)


def _filled(rng, text):
    text = text.replace("SHARED", "shared")
    while "E" in text.replace("Error", ""):
        text = text.replace("E", rng.choice(_EXPRESSIONS).replace("SHARED", "shared"), 1)
    for capital, name in zip("ABC", rng.sample(_ARRAYS, 3), strict=True):
        text = text.replace(capital, rng.choice(_ARRAYS) if rng.random() < 0.1 else name)
    return text.replace("R", rng.choice(_ROWS))


def _block(rng, depth):
    lines = []
    for _ in range(rng.randint(1, 4 - depth)):
        draw = rng.random()
        if draw < 0.1:
            lines += [f"if {_filled(rng, rng.choice(_CONDITIONS))}:", f" {rng.choice(_EXITS)}"]
        elif draw < 0.3 and depth < 2:
            inner = ("for _ in range(2):", "for _ in range(11):", "for _ in (1, 2):")
            head = f"if {_filled(rng, rng.choice(_CONDITIONS))}:"
            lines += [head if draw < 0.2 else rng.choice(inner)]
            lines += [f" {line}" for line in _block(rng, depth + 1)]
        else:
            lines.append(_filled(rng, rng.choice(_STATEMENTS)))
    return lines


def source_of(seed):
    rng = random.Random(seed)
    lines = ["c, d, t, s, n, i = a * 2, b + 1, 0.0, a[0], 0, 0", "box, log = [a * 3, b * 3], []"]
    lines += ["a, b = a.copy(), b.copy()"] * (rng.random() < 0.5) + ["first = c"]
    for _ in range(1 + (rng.random() < 0.2)):
        head = rng.choice(_HEADS)
        body = ["i += 1"] * head.startswith("while") + _block(rng, 0)
        lines += ["i = 0", head, *(f" {line}" for line in body)]
    lines += [_filled(rng, rng.choice(_STATEMENTS)) for _ in range(rng.randint(0, 2))]
    names = (*_ARRAYS, *_ARRAYS, "t", "s", "n", "i", "box", "log", "first")
    lines.append(f"return {', '.join(rng.sample(names, 5))}")
    return "def program(a, b, table, steps, rate):\n" + "".join(f" {line}\n" for line in lines)


def _arrays_in(value):
    if isinstance(value, list | tuple):
        return [array for item in value for array in _arrays_in(item)]
    return [value] if isinstance(value, np.ndarray) else []


def _are_same(found, wanted):
    if isinstance(wanted, list | tuple):
        is_alike = type(found) is type(wanted) and len(found) == len(wanted)
        return is_alike and all(map(_are_same, found, wanted))
    if isinstance(wanted, str | type):
        return found == wanted
    return type(found) is type(wanted) and np.allclose(found, wanted, 1e-9, 1e-12, equal_nan=True)


def _outcome(function, space, arguments):
    """The results, all that the call may have changed, and which of those arrays share memory."""
    try:
        results = function(*arguments)
    except (ValueError, IndexError) as error:
        results = isinstance(error, IndexError), str(error)
    state = [results, arguments, space["shared"], space["seen"]]
    arrays = _arrays_in(state)
    arrays = arrays[:12] + arrays[12:][-12:]
    return [state, str([np.shares_memory(one, other) for one in arrays for other in arrays])]


def differences(seed, calls=6):
    """None if there are none. The calls differ in their counts, their data and their aliases."""
    rng, source, spaces = np.random.default_rng(seed), source_of(seed), []
    for _ in range(2):
        spaces.append({"np": np, "math": math, "seen": []})
        exec(f"def helper(x, y):\n return 0.5 * (x - y)\n{source}", spaces[-1])
    options = {"precision": "high"} if seed % 5 == 0 else {}
    functions = tw.kernel(spaces[0]["program"], **options), spaces[1]["program"]
    sizes = [(6,), (40,), (9, 40, 41, 300), (2100,)][seed % 4]
    for call in range(calls):
        size = rng.choice(sizes)
        steps, alias = int(rng.choice([20, 20, 21, 23, 36, 45, 3])), rng.integers(12)
        arrays, outcomes = (*rng.random((3, size)), rng.random((40, size))), []
        for function, space in zip(functions, spaces, strict=True):
            a, b, space["shared"], table = copy.deepcopy(arrays)
            b = a if alias == 0 else table[7] if alias == 1 else b
            space["shared"] = b if alias == 2 else space["shared"]
            with warnings.catch_warnings(action="ignore"):
                outcomes.append(_outcome(function, space, (a, b, table, steps, 0.5 - call / 64)))
        if not _are_same(*outcomes):
            return f"Call {call}, of {steps} steps with alias {alias}, differs:\n{source}"
    return None
