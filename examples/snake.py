"""The Snake activation as one fused kernel, beside the same formula in NumPy."""

import timeit
from typing import Any

import numpy as np

import tilewise as tw


def formula(x: Any, alpha: Any) -> Any:
    return x + np.sin(alpha * x) ** 2 / alpha


def main() -> None:
    random = np.random.default_rng(0)
    x = random.standard_normal((64, 4096), np.float32)
    alpha = random.uniform(0.5, 2, (64, 1)).astype(np.float32)
    truth = formula(x.astype(np.float64), alpha.astype(np.float64))

    tw.set_num_threads(1)
    print(f"x + sin(alpha * x) ** 2 / alpha on {x.size:,} float32 values, one thread")
    for name, snake in {"NumPy": formula, "Tilewise": tw.kernel(formula)}.items():
        error = np.abs(snake(x, alpha) - truth).max()
        seconds = min(timeit.repeat(lambda run=snake: run(x, alpha), number=1, repeat=50))
        print(f"{name:>9}: {seconds / x.size * 1e9:.2f} ns per value, largest error {error:.1e}")


if __name__ == "__main__":
    main()
