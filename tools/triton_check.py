"""Exported Triton files, judged by Triton itself.

  python -m tools.triton_check interpreter   every op and dtype, and kernels along axes, on the CPU
  python -m tools.triton_check compiler      the same built for sm_90 and gfx942, with no GPU
  python -m tools.triton_check gpu           the same on a GPU

With --sample, each takes a part of the ops.
"""

import argparse
import importlib.util
import itertools
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

import tilewise as tw
from examples.tile_kernels import CASES
from tilewise.ir.dtypes import BFLOAT16, FLOAT32
from tools import op_matrix

_GPUS = (("cuda", 90, 32), ("hip", "gfx942", 64))
# Instructions that flush subnormals or approximate. AMD's exact division and root start from such.
_INEXACT = re.compile(r"\b\w+(\.\w+)*\.(approx|ftz|full)\b|\b(add|sub|mul)\.f(32|64)\b")
_LOOSE_FLAGS = re.compile(r"\b(contract|afn|arcp|reassoc|nsz|fast|fmuladd)\b")
_ASCEND = {"target": "ascend-a2", "language": "triton"}

_ALONG_AXES: dict[str, Callable[..., Any]] = {
    "softmax": lambda x, i: (tw.softmax(x), tw.log_softmax(x, 0), tw.logsumexp(x, 1)),
    "norms": lambda x, i: (tw.layer_norm(x), tw.rms_norm(x), x.std((0, 2))),
    "totals": lambda x, i: (x.sum(), (x / 9 + 1).prod(0), x.argmax(1), (x > 0).any(-1), x.min(0)),
    "views": lambda x, i: np.roll(x, 1, 1)[::-1] - np.pad(x[..., 1:], ((0, 0), (0, 0), (1, 0))),
    "gathers": lambda x, i: x[:, i].sum(1) + np.take(x * 2, i[:1], 1)[:, 0],
}


class _Judge:
    def __init__(self, way: str, folder: str) -> None:
        self._way, self._folder, self._numbers = way, folder, itertools.count()
        self._device = "cuda" if way == "gpu" else "cpu"
        self.faults: list[str] = []
        self.count = 0

    def exported(self, kernel: Any, example: Sequence[Any], **options: str) -> Callable[..., Any]:
        """It takes and gives NumPy's arrays. Where it only compiles, it gives None."""
        name, options = f"kernel{next(self._numbers)}", options or {"target": "triton"}
        [path] = kernel.export(*example, directory=self._folder, name=name, **options)
        spec: Any = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self.count += 1
        if self._way == "compiler":
            for own in [own for own in vars(module) if "_loops" in own]:
                setattr(module, own, _Compiling(getattr(module, own), self.faults))

        def run(*arguments: Any) -> Any:
            results = getattr(module, name)(*map(self._tensor, arguments))
            return None if self._way == "compiler" else list(map(_array, _several(results)))

        return run

    def _tensor(self, array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        dtype = getattr(torch, array.dtype.name)
        flat = torch.from_numpy(array.reshape(-1).view(np.uint8).copy())
        return flat.to(self._device).view(dtype).reshape(array.shape)

    def ops(self, is_sample: bool) -> None:
        for number, dtype in enumerate(op_matrix.EVERY_DTYPE):
            entries = op_matrix.op_entries(dtype) + op_matrix.conversion_entries(dtype)
            step = (97 if self._way == "compiler" else 23) if is_sample else 1
            inputs = op_matrix.operands(dtype, 8)
            for batch in op_matrix.batches(dtype, entries[number % step :: step], 4):
                if results := self.exported(batch.kernel, inputs)(*inputs):
                    self.faults += op_matrix.mismatches(batch, inputs, results)

    def _compare(self, title: str, found: Any, wanted: Any, tolerance: float) -> None:
        for ours, theirs in zip(found, _several(wanted), strict=True) if found else ():
            # A code may round the other way, and so may the last bit of a 16-bit float.
            unit = {"int8": 1, "float16": 2**-8, "bfloat16": 2**-5}.get(ours.dtype.name, tolerance)
            is_alike = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if not (
                is_alike and np.allclose(ours.astype("f8"), theirs.astype("f8"), tolerance, unit)
            ):
                self.faults.append(f"{title} differs, in {ours.dtype} {ours.shape}")

    def along_axes(self) -> None:
        """Each is exported at one size, and called at others."""
        for title, function, example, calls in _calls():
            kernel = tw.kernel(function, precision="high")
            run = self.exported(kernel, example)
            for arguments in calls[-1:] if self._way == "compiler" else calls:
                tolerance = 1e-13 if arguments[0].dtype == "f8" else 5e-7
                self._compare(title, run(*arguments), kernel(*arguments), tolerance)

    def on_ascend(self) -> None:
        def functions(x: Any, scale: Any) -> Any:
            return (
                tw.gelu(x) * scale,
                tw.tanh(x),
                tw.sin(x),
                tw.sigmoid(x),
                tw.log1p(abs(x)),
                x // 3,
            )

        x = np.random.default_rng(0).standard_normal((50, 300))
        calls = [("functions", functions, [x.astype(dtype), 0.3]) for dtype in (FLOAT32, BFLOAT16)]
        calls += [
            (title, function, own[-1])
            for title, function, _, own in _calls()
            if title in (*CASES, "norms")
        ]
        for title, function, arguments in calls:
            if arguments[0].dtype == "f8":
                arguments = arguments[0].astype("f4"), *arguments[1:]
            kernel = tw.kernel(function)
            found = self.exported(kernel, arguments, **_ASCEND)(*arguments)
            self._compare(f"{title} for Ascend", found, kernel(*arguments), 1e-5)


def _calls() -> Iterator[tuple[str, Any, Sequence[Any], Sequence[Any]]]:
    for title, (function, make) in CASES.items():
        others = [make(rows=1, length=6), make(rows=37, length=10), make(rows=3, length=2500)]
        yield title, function, make(), [make(rows=1)] if "long" in title else others
    random = np.random.default_rng(0)
    for (title, function), dtype in zip(_ALONG_AXES.items(), itertools.cycle(("f4", "f8"))):
        shapes = (8, 8, 8), (1, 5, 3), (3, 40, 70)
        calls = [
            (random.standard_normal(own).astype(dtype), random.integers(-5, 5, 4)) for own in shapes
        ]
        yield title, function, calls[0], calls


def _several(results: Any) -> Any:
    return results if isinstance(results, tuple) else [results]


def _array(tensor: Any) -> Any:
    bytes_ = tensor.reshape(-1).view(torch.uint8).cpu().numpy()
    return bytes_.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)


class _Compiling:
    """In a kernel's place: a launch compiles it for each GPU, and reads the code."""

    def __init__(self, kernel: Any, faults: list[str]) -> None:
        self._kernel, self._faults = kernel, faults

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self._launch

    def _launch(self, *arguments: Any, ROWS: int, COLUMNS: int, **options: Any) -> None:
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.runtime.jit import mangle_type

        types = [*map(mangle_type, arguments), "constexpr", "constexpr"]
        signature = dict(zip(self._kernel.arg_names, types, strict=True))
        source = triton.compiler.ASTSource(
            self._kernel, signature, {"ROWS": ROWS, "COLUMNS": COLUMNS}
        )
        for gpu in _GPUS:
            code = triton.compile(source, GPUTarget(*gpu), options).asm
            lines = [line for line in code["llir"].splitlines() if line.startswith("  ")]
            found = _LOOSE_FLAGS.search("\n".join(lines)) or _INEXACT.search(code.get("ptx", ""))
            if found:
                self._faults.append(f"{self._kernel.__name__} for {gpu[1]} has {found[0]}")


def faults(way: str, is_sample: bool) -> list[str]:
    # Triton reads this as it is imported.
    os.environ["TRITON_INTERPRET"] = str(int(way == "interpreter"))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        judge = _Judge(way, folder)
        judge.along_axes()
        if way == "interpreter":
            judge.on_ascend()
        judge.ops(is_sample)
    print(f"Triton's {way}: {len(judge.faults)} faults in {judge.count} files.")
    return judge.faults


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("way", choices=("interpreter", "compiler", "gpu"))
    parser.add_argument("--sample", action="store_true")
    flags = parser.parse_args()
    sys.exit("\n".join(faults(flags.way, flags.sample)) or None)


if __name__ == "__main__":
    main()
