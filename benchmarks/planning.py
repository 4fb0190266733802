"""How long the tile planner takes, on the largest tensors and on large graphs.

python -m benchmarks.planning
"""

import time
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

import tilewise as tw
from benchmarks.timing import hardware

NODES = 1000
_BACK = tuple(np.random.default_rng(0).integers(np.minimum(np.arange(NODES) + 2, 20)).tolist())


def snake(x: Any, alpha: Any) -> Any:
    return x + tw.sin(alpha * x) ** 2 / alpha


def chain(x: Any, y: Any) -> Any:
    for _ in range(NODES // 2):
        x = tw.sin(x) + y
    return x


def tangle(x: Any, y: Any) -> Any:
    """Each op reads two of the last twenty values, and the result needs them all."""
    values = [x, y]
    for step in range(NODES):
        op = (tw.add, tw.multiply, tw.maximum)[step % 3]
        values.append(op(values[-1], values[-1 - _BACK[step]]))
    return values[-1]


def wide_sum(x: Any, y: Any) -> Any:
    return reduce(tw.add, (tw.erf(x * (n + 2.0)) for n in range(NODES // 3)), y)


def composed_chain(x: Any, y: Any) -> Any:
    """The chip has no tanh, so each becomes 14 ops."""
    for _ in range(NODES):
        x = tw.tanh(x)
    return x


CASES: list[tuple[str, Callable[..., Any], tuple[int, ...]]] = [
    ("snake, 2^31 - 1 elements", snake, (2**31 - 1,)),
    ("snake, 2^31 - 2 elements in 4 axes", snake, (126, 341, 151, 331)),
    (f"{NODES:,} nodes, a chain", chain, (4096, 4096)),
    (f"{NODES:,} nodes, tangled", tangle, (4096, 4096)),
    (f"{NODES:,} nodes, a wide sum", wide_sum, (4096, 4096)),
    (f"{NODES:,} nodes, all tanh", composed_chain, (4096, 4096)),
]


def main() -> None:
    print(f"{hardware()}. CPU seconds to trace, plan and print for ascend-a2, best of 3.")
    for label, function, shape in CASES:
        x = np.broadcast_to(np.float16(0), shape)
        seconds = []
        for _ in range(3):
            start = time.process_time()
            plan = tw.kernel(function).plan(x, x, target="ascend-a2")
            str(plan)
            seconds.append(time.process_time() - start)
        fill = plan.peak_bytes / plan.memory_bytes
        print(f"{label:36} {min(seconds):6.3f} s  {plan.tile_count:9,} tiles  {fill:6.1%} full")


if __name__ == "__main__":
    main()
