"""Find a target's file by its name, a part's name or a path, and the files that it is like."""

import functools
import os
import tomllib
from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewise._errors import BadTypeError, BadValueError
from tilewise._files import read_text, require_file
from tilewise.targets.reading import read_target
from tilewise.targets.section import Section, did_you_mean
from tilewise.targets.target import Target

TargetLike = str | os.PathLike[str] | Target

FORMAT = 1
MAX_FILE_BYTES = 1 << 20
MAX_CHAIN_FILES = 8

_BUNDLED_FOLDER = Path(__file__).parent / "data"
_LISTS = ("ops", "patterns")
# What is true of one chip alone.
_NEVER_INHERITED = ("name", "description", "parts", "toolchain.judged")


def target_names() -> list[str]:
    """The names of the targets that come with Tilewise."""
    return sorted(path.stem for path in _BUNDLED_FOLDER.glob("*.toml"))


def load_target(target: TargetLike) -> Target:
    """The target with this name or part name, in any letter case, or in this file."""
    if isinstance(target, Target):
        return target
    if isinstance(target, os.PathLike):
        return _read(Path(target))[0]
    if not isinstance(target, str):
        raise BadTypeError(f"A target is a name or a file's path, not {type(target).__name__}.")
    found = _find(target, Path())
    return (_read(found) if isinstance(found, Path) else _bundled(found))[0]


def _find(word: str, folder: Path) -> str | Path:
    """The name of a bundled target, or else a path."""
    names = target_names()
    wanted = word.strip().lower().replace("_", "-")
    if wanted in names:
        return wanted
    parts = {part.lower(): name for name in names for part in _bundled(name)[0].parts}
    if wanted in parts:
        return parts[wanted]
    path = folder / os.path.expanduser(word)  # noqa: PTH111
    if wanted.endswith(".toml") or os.sep in word or os.path.isfile(path):  # noqa: PTH113
        return path
    raise BadValueError(
        f"Unknown target {word!r}.{did_you_mean(wanted, [*names, *parts])} "
        f"The targets are {', '.join(names)}, or the path of your own target file."
    )


@functools.cache
def _bundled(name: str) -> tuple[Target, Section]:
    target, root = _read(_BUNDLED_FOLDER / f"{name}.toml")
    return replace(target, argument=name), root


def _read(path: Path, heirs: tuple[Path, ...] = ()) -> tuple[Target, Section]:
    """The target, and its entries with all that it inherits. `heirs` are waiting for it."""
    root, inherited = _parse(path), tuple[Path, ...]()
    if "like" in (tiles := root.section("tiles")).entries:
        base = _bundled(tiles.choice("like", target_names()))[1].section("tiles")
        if not base.entries:
            raise tiles.error("like", "names a target with no [tiles] table. Try ascend-a2.")
        tiles = _with(tiles, source=tiles.get("source", str, base.get("source", str, "")))
        root = _with(root, tiles=_merged(tiles, base))
    if "like" in root.entries:
        parent, base = _read_parent(root, (*heirs, path.resolve()))
        root, inherited = _inherit(root, base), parent.files
    elif "drop" in root.entries:
        raise root.error("drop", "takes facts from the target named by like, and there is none.")
    # Before there was [processor], a CPU's file chose one by the name of a bundled target.
    name, kind = root.get("name", str, path.stem), root.get("kind", str, "").strip().lower()
    is_namesake = kind == "cpu" and name in target_names() and path.parent != _BUNDLED_FOLDER
    if is_namesake and not root.entries.keys() & {"processor", "like"}:
        root = _with(root, processor=_bundled(name)[1].entries.get("processor"))
    return read_target(root, (path, *inherited)), root


def _parse(path: Path) -> Section:
    if require_file(path, "target file").stat().st_size > MAX_FILE_BYTES:
        raise BadValueError(f"{path} is over 1 MiB, too large for a target file.")
    try:
        root = Section(tomllib.loads(read_text(path, "target file")), str(path))
    except tomllib.TOMLDecodeError as error:
        raise BadValueError(f"{path} is not valid TOML: {error}.") from error
    except RecursionError as error:
        raise BadValueError(f"{path} is nested too deeply for a target file.") from error
    if "format" not in root.entries:
        raise root.error("format", f"is missing. A target file starts with: format = {FORMAT}")
    if (version := root.get("format", int)) != FORMAT:
        raise root.error("format", f"is {version}, and this Tilewise reads format {FORMAT} only.")
    return root


def _read_parent(root: Section, chain: tuple[Path, ...]) -> tuple[Target, Section]:
    """`chain` has the files that lead here, with this one last."""
    word = root.get("like", str).replace("\\", "/")
    try:
        found = _find(word, chain[-1].parent)
        if isinstance(found, str):
            return _bundled(found)
        require_file(found, "target file")
    except ValueError as error:
        raise root.error("like", f"is wrong: {error}") from None
    route = " -> ".join(path.name for path in (*chain, found))
    if found.resolve() in chain:
        raise root.error("like", f"leads in a circle: {route}. Remove one of the links.")
    if len(chain) == MAX_CHAIN_FILES:
        raise root.error("like", f"leads through over {MAX_CHAIN_FILES} files: {route}. Use fewer.")
    return _read(found, chain)


def _inherit(root: Section, base: Section) -> Section:
    base, held = _without(base, _NEVER_INHERITED)
    words = {word.strip().lower(): word for word in root.several("drop", str)}
    for path in sorted(words.keys() - held):
        hint = did_you_mean(path, sorted(held))
        raise root.error("drop", f"has {words[path]!r:.60}, which is not inherited.{hint}")
    base, _ = _without(base, words)
    # An inherited fact keeps its citation, even if this file gives the key to another.
    theirs, ours = base.section("sources").entries, root.section("sources").entries
    base = _cited(base, {key: text for key, text in theirs.items() if ours.get(key, text) != text})
    return _with(_merged(root, _with(base, sources=None)), sources={**theirs, **ours})


def _with(section: Section, /, **entries: Any) -> Section:
    """The section with these entries set, where None removes a key."""
    merged = {**section.entries, **entries}
    return replace(
        section, entries={key: entry for key, entry in merged.items() if entry is not None}
    )


def _merged(own: Section, base: Section) -> Section:
    """Tables merge key by key, ops and patterns follow the inherited ones, other values replace."""
    # A source does not vouch for a table that has changed.
    entries = dict(_with(base, source=None).entries if own.entries else base.entries)
    for key, value in own.entries.items():
        if key in _LISTS:
            value = [*base.sections(key), *own.sections(key)]
        elif isinstance(value, dict) and isinstance(entries.get(key), dict | Section):
            value = _merged(own.section(key), base.section(key))
        entries[key] = value
    return replace(own, entries=entries, inherited=base.entries.keys() - own.entries.keys())


def _without(section: Section, paths: Container[str], prefix: str = "") -> tuple[Section, set[str]]:
    """The section less the keys and ops at these lower-case dotted paths, and every path left."""
    entries, held = {}, set[str]()
    for key, value in section.entries.items():
        if (path := prefix + key.lower()) in paths:
            continue
        if key in _LISTS and not isinstance(value, str):
            value = []
            for entry in section.sections(key):
                names = {f"{path}.{name.strip().lower()}": name for name in entry.listed("names")}
                held.update(names)
                if left := [name for dotted, name in names.items() if dotted not in paths]:
                    value.append(_with(entry, names=left))
        elif isinstance(value, dict | Section):
            value, inner = _without(section.section(key), paths, f"{path}.")
            held |= inner
        entries[key] = value
        held.add(path)
    return replace(section, entries=entries), held


def _cited(value: Any, texts: dict[str, str]) -> Any:
    """The value, with these citations written out wherever their keys are a source."""
    if isinstance(value, Section):
        return replace(value, entries=_cited(value.entries, texts))
    if isinstance(value, list):
        return [_cited(item, texts) for item in value]
    if not isinstance(value, dict):
        return value
    cited = {key: _cited(item, texts) for key, item in value.items()}
    is_key = isinstance(source := cited.get("source"), str) and source in texts
    return cited | {"source": texts[cited["source"]]} if is_key else cited
