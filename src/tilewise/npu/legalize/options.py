"""What the user asks of `legalize`, beyond the build itself."""

from dataclasses import dataclass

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
