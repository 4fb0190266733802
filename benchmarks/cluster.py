"""Snake over a Dask array of four times the workers' memory, beside Dask's own ufuncs.

Run: python -m benchmarks.cluster
"""

import tempfile
import time
from typing import Any

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import tilewise as tw
from benchmarks.scaling import snake
from benchmarks.timing import hardware, peak_memory

WORKERS = 2
MEBIBYTE = 2**20
MEMORY_LIMIT = 512 * MEBIBYTE
CHANNELS = 256
BLOCK_LENGTH = 2**14
LENGTH = 4 * WORKERS * MEMORY_LIMIT // (CHANNELS * 4)


def measure(name: str, result: Any) -> float:
    """On a cluster of its own, so that the peak memory is its own."""
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            memory_limit=MEMORY_LIMIT,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            local_directory=folder,
        ) as cluster,
        Client(cluster) as client,
    ):
        # Lets the workers import what they need.
        result[:, : 4 * BLOCK_LENGTH].mean().compute()
        start = time.perf_counter()
        mean = result.mean().compute()
        seconds = time.perf_counter() - start
        peak = max(client.run(peak_memory).values())
    print(f"{name}: {seconds:.1f} s, mean {mean:.6f}, a worker's peak {peak // MEBIBYTE} MiB")
    return seconds


def main() -> None:
    x = da.random.default_rng(0).random(
        (CHANNELS, LENGTH), chunks=(CHANNELS, BLOCK_LENGTH), dtype=np.float32
    )
    alpha = np.linspace(0.5, 2, CHANNELS, dtype=np.float32)[:, None]
    print(hardware())
    print(f"{x.nbytes // MEBIBYTE} MiB on {WORKERS} workers of {MEMORY_LIMIT // MEBIBYTE} MiB")
    measure("the input alone", x)
    peer = measure("Dask's ufuncs", snake(x, alpha, da.sin))
    ours = measure("Tilewise", tw.kernel(snake)(x, alpha))
    print(f"Tilewise is {peer / ours:.1f} times as fast, making the input included")


if __name__ == "__main__":
    main()
