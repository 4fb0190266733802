"""What the user asks of `legalize`, beyond the build itself."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

from tilewise._errors import BadTypeError, BadValueError
from tilewise._files import AnyPath
from tilewise.npu.metrics.requests import MetricLike, MetricRequest, read_metrics
from tilewise.npu.simulation.streams import StateLike, read_states

DEFAULT_MARGIN = 0.25


@dataclass(frozen=True)
class Options:
    """`tolerance` is None for the default, and with `auto`, where no rewrite has a limit."""

    tolerance: float | None = None
    auto: bool = False
    max_loss: float | None = None
    margin: float = DEFAULT_MARGIN
    exact_only: bool = False
    keep: frozenset[str] = frozenset()
    vendor: AnyPath | None = None
    metrics: tuple[MetricRequest, ...] = ()
    # From each output that is fed back to its input.
    states: Mapping[str, str] = field(default_factory=dict)
    # Whether to measure where along the model accuracy is lost, which only the page shows.
    profiles: bool = False

    def flags(self) -> Iterator[str]:
        """The command-line words that ask for the same again."""
        values: dict[str, Sequence[object]] = {
            "--tolerance": ["auto" if self.auto else self.tolerance],
            "--max-loss": [self.max_loss],
            "--margin": [None if self.margin == DEFAULT_MARGIN else self.margin],
            "--keep": sorted(self.keep),
            "--metric": [request for request in self.metrics if not request.function],
            "--state": [f"{output}={name}" for output, name in self.states.items()],
            "--vendor": [self.vendor],
        }
        for flag, given in values.items():
            yield from (word for value in given if value is not None for word in (flag, str(value)))
        if self.exact_only:
            yield "--exact-only"


def read_options(
    *,
    tolerance: float | str | None,
    max_loss: float | None,
    margin: float | None,
    exact_only: bool,
    keep: Iterable[str] | None,
    vendor: AnyPath | None,
    metric: MetricLike = None,
    state: StateLike = None,
) -> Options:
    auto = isinstance(tolerance, str) and tolerance.strip().lower() == "auto"
    fraction = None if auto else _number(tolerance)
    if fraction is not None and not 0 < fraction <= 1:
        raise BadValueError(
            f"The tolerance is {tolerance!r}. Give a fraction of the output's range, above 0 and "
            "at most 1, such as 0.01, or auto."
        )
    loss = _number(max_loss)
    if loss is not None and not loss >= 0:
        raise BadValueError(f"--max-loss is {max_loss!r}. Give decibels, 0 or more, such as 1.5.")
    room = DEFAULT_MARGIN if margin is None else _number(margin)
    if room is None or not 0 <= room < math.inf:
        raise BadValueError(
            f"--margin is {margin!r}. Give a fraction of the calibrated range, 0 or more, "
            "such as 0.25."
        )
    if not isinstance(keep, Iterable | None):
        raise BadTypeError(f"keep is {type(keep).__name__}. Give a list of node names.")
    names = frozenset([keep] if isinstance(keep, str) else map(str, keep or ()))
    return Options(
        fraction,
        auto,
        loss,
        room,
        bool(exact_only),
        names,
        vendor,
        read_metrics(metric),
        read_states(state),
    )


def _number(given: object) -> float | None:
    """NaN, which is in no range, for anything but a number."""
    if given is None:
        return None
    return float(given) if isinstance(given, Real) else math.nan
