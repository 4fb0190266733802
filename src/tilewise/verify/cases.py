"""What is verified: one op in one dtype, at one or more precisions."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, INTEGERS, Array, DType
from tilewise.ir.graph import Graph
from tilewise.ir.printer import format_graph
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import OPS, PRECISIONS, Op, Precision, as_precision
from tilewise.runtime.cuda.transfer import run_on_gpu
from tilewise.runtime.functions import op_kernel
from tilewise.runtime.graph_kernel import GraphKernel, traced_function_at
from tilewise.targets.catalog import TargetLike, load_target
from tilewise.targets.section import did_you_mean

BOUNDED_FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
_DTYPES = {dtype.name: dtype for dtype in (FLOAT64, *BOUNDED_FLOATS, *INTEGERS)}
_WITHOUT_A_RECORD = ("cast", "clip", "dequantize", "quantize")
_FOR_INTEGER_OPS = (_DTYPES["int32"], _DTYPES["int16"])

# (kernel, inputs, out): fills `out`. All are one-dimensional NumPy arrays of one length.
Runner: TypeAlias = Callable[[GraphKernel, Sequence[Array], Array], None]


def _run_on_cpu(kernel: GraphKernel, inputs: Sequence[Array], out: Array) -> None:
    kernel(*inputs, out=out)


def _run_on_gpu(kernel: GraphKernel, inputs: Sequence[Array], out: Array) -> None:
    [out[...]] = run_on_gpu(kernel, inputs)


# What runs a case on each kind of target.
RUNNERS: dict[str, Runner] = {"cpu": _run_on_cpu, "gpu": _run_on_gpu}


@dataclass(frozen=True)
class Case:
    name: str
    dtype: DType
    precisions: tuple[Precision, ...] = PRECISIONS
    runner: str = "cpu"

    @property
    def op(self) -> Op:
        return OPS[self.name]

    @property
    def _operands(self) -> tuple[Operand, ...]:
        return (Operand(self.dtype),) * self.op.arity

    @property
    def result_dtype(self) -> DType:
        return self.op.rule(self._operands).result

    def expansion(self, precision: Precision) -> Graph:
        return traced_function_at(op_kernel(self.name, precision), self._operands).primitives

    def fingerprint(self, precision: Precision) -> str:
        """A hash of the algorithm, with every constant in it."""
        return hashlib.sha256(format_graph(self.expansion(precision)).encode()).hexdigest()

    def stand_in(self, precision: Precision) -> Precision:
        """The last precision with the same code. It has the tightest bound, so speaks for all."""
        expansion = self.expansion(precision)
        return [other for other in self.precisions if self.expansion(other) == expansion][-1]

    def run(self, precision: Precision, inputs: Sequence[Array], out: Array | None = None) -> Array:
        if out is None:
            out = np.empty(len(inputs[0]), self.result_dtype)
        RUNNERS[self.runner](op_kernel(self.name, precision), inputs, out)
        return out

    def floor(self, precision: Precision, inputs: Sequence[Array]) -> Array:
        """At each input, the value whose ULP is the smallest that errors are counted in."""
        floor = self.op.ulp_floors.get(precision, 0.0) * np.asarray(self.op.floors_where(*inputs))
        return np.broadcast_to(floor, inputs[0].shape)

    def reference(self, inputs: Sequence[Array]) -> Array:
        """The op's value by NumPy or SciPy. Floats are float64, before and after."""
        with np.errstate(all="ignore"):
            if self.dtype in FLOATS:
                inputs = [array.astype(FLOAT64) for array in inputs]
            if self.dtype == FLOAT16:
                # Only this conversion leaves a NaN signalling, and libm's pow(NaN, 0) minds.
                inputs = [array * 1 for array in inputs]
            return np.asarray(self.op.reference(*inputs))


def select_cases(
    names: Sequence[str] = (),
    dtype: str | None = None,
    precision: str | None = None,
    target: TargetLike = "cpu",
) -> list[Case]:
    """What is left out stands for all that exist. An op that is named must have what is asked."""
    runner = _runner_for(target)
    chosen_dtype = None if dtype is None else _dtype_named(dtype)
    precisions = PRECISIONS if precision is None else (as_precision(precision),)
    cases = []
    for name in dict.fromkeys(map(_op_named, names or sorted(OPS))):
        for each in _default_dtypes(name) if chosen_dtype is None else (chosen_dtype,):
            try:
                cases.append(_offered(Case(name, each, precisions, runner)))
            except (BadTypeError, UnsupportedError):
                if names:
                    raise
    return cases


def _runner_for(target: TargetLike) -> str:
    found = load_target(target)
    if found.kind not in RUNNERS or found.processor is not None:
        raise UnsupportedError(
            f"verify must run the code, and can't run code for {found.name} here. "
            "Use one of: cpu, cuda."
        )
    return found.kind


def _op_named(name: str) -> str:
    wanted = name.lower()
    if wanted not in OPS:
        cause = f"verify knows no op {name!r}.{did_you_mean(wanted, list(OPS))}"
        if wanted in _WITHOUT_A_RECORD:
            cause = f"{wanted} approximates nothing, so verify does not measure it."
        raise BadValueError(f"{cause} Use one of: {', '.join(sorted(OPS))}.")
    return wanted


def _dtype_named(name: str) -> DType:
    wanted = name.lower()
    if wanted not in _DTYPES:
        raise BadTypeError(f"verify knows no dtype {name!r}. Use one of: {', '.join(_DTYPES)}.")
    return _DTYPES[wanted]


def _default_dtypes(name: str) -> tuple[DType, ...]:
    try:
        OPS[name].rule([Operand(FLOAT32)] * OPS[name].arity)
    except BadTypeError:
        return _FOR_INTEGER_OPS
    return BOUNDED_FLOATS


def _offered(case: Case) -> Case:
    """The case without the precisions that its op refuses, unless it refuses them all."""
    offered = []
    for precision in case.precisions:
        with suppress(UnsupportedError):
            case.expansion(precision)
            offered.append(precision)
    if not offered:
        case.expansion(case.precisions[0])
    if case.dtype in INTEGERS and case.result_dtype in FLOATS:
        floats = ", ".join(dtype.name for dtype in BOUNDED_FLOATS)
        raise BadTypeError(f"{case.name} turns integers into floats. Use one of: {floats}.")
    return replace(case, precisions=tuple(offered))
