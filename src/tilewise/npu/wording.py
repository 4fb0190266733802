"""Words that the messages of several commands share."""

import math
import os
import shlex
import subprocess
from collections.abc import Iterable

_MOST_LISTED = 3


def describe_snr(snr: float | None) -> str:
    return "can't be compared" if snr is None else "exact" if snr == math.inf else f"{snr:.1f} dB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: list[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f", and {rest:,} more" if rest > 0 else "")


def command_line(words: Iterable[str]) -> str:
    """A `tilewise` command, quoted for this system's shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join(["tilewise", *words])
