"""How a kernel is run on each target that can be verified."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilewise._errors import UnsupportedError
from tilewise.ir.dtypes import Array
from tilewise.runtime.cuda.transfer import run_on_gpu
from tilewise.runtime.kernel import Kernel
from tilewise.targets.catalog import TargetLike, load_target

# (kernel, inputs, out): fills `out`. All are one-dimensional NumPy arrays of one length.
Runner: TypeAlias = Callable[[Kernel, Sequence[Array], Array], None]


def _run_on_cpu(kernel: Kernel, inputs: Sequence[Array], out: Array) -> None:
    kernel(*inputs, out=out)


def _run_on_gpu(kernel: Kernel, inputs: Sequence[Array], out: Array) -> None:
    [out[...]] = run_on_gpu(kernel, inputs)


RUNNERS: dict[str, Runner] = {"cpu": _run_on_cpu, "cuda": _run_on_gpu}


def runner_name(target: TargetLike) -> str:
    name = load_target(target).name
    if name not in RUNNERS:
        raise UnsupportedError(
            f"verify must run the code, and can't run code for {name} here. "
            f"Use one of: {', '.join(RUNNERS)}."
        )
    return name
