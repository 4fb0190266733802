"""Find a target by its name, a part's name or a path."""

from __future__ import annotations

import functools
import os
from dataclasses import replace
from pathlib import Path

from tilewise._errors import BadTypeError, BadValueError
from tilewise.targets.reading import BUNDLED_FOLDER, read_target
from tilewise.targets.table import did_you_mean
from tilewise.targets.target import Target

TargetLike = str | os.PathLike[str] | Target


def target_names() -> list[str]:
    """The names of the targets that come with Tilewise."""
    return sorted(path.stem for path in BUNDLED_FOLDER.glob("*.toml"))


@functools.cache
def _bundled(name: str) -> Target:
    return replace(read_target(BUNDLED_FOLDER / f"{name}.toml"), argument=name)


def load_target(target: TargetLike) -> Target:
    """The target with this name or part name, in any letter case, or in this file."""
    if isinstance(target, Target):
        return target
    if isinstance(target, os.PathLike):
        return read_target(Path(target))
    if not isinstance(target, str):
        raise BadTypeError(f"A target is a name or a file's path, not {type(target).__name__}.")

    names = target_names()
    wanted = target.strip().lower().replace("_", "-")
    if wanted in names:
        return _bundled(wanted)
    parts = {part.lower(): name for name in names for part in _bundled(name).parts}
    if wanted in parts:
        return _bundled(parts[wanted])
    if wanted.endswith(".toml") or os.sep in target or os.path.isfile(target):  # noqa: PTH113
        return read_target(Path(os.path.expanduser(target)))  # noqa: PTH111
    raise BadValueError(
        f"Unknown target {target!r}.{did_you_mean(wanted, [*names, *parts])} "
        f"The targets are {', '.join(names)}, or the path of your own target file."
    )
