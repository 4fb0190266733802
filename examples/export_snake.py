"""Export Snake for call_snake.c: python examples/export_snake.py FOLDER cpu|aarch64"""

import sys
from typing import Any

import numpy as np

import tilewise as tw


@tw.kernel
def snake(x: Any, alpha: Any) -> Any:
    return x + tw.sin(alpha * x) ** 2 / alpha


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    # Only the dtypes and shapes matter: two channels of five samples, and an alpha for each.
    x, alpha = np.empty((2, 5), np.float32), np.empty((2, 1), np.float32)
    print(*snake.export(x, alpha, directory=sys.argv[1], target=sys.argv[2]))
