"""`with` blocks that only silence warnings. They leave no trace, so a replay needs them only
around the steps that NumPy takes inside them.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

_KINDS_OF_ERROR = ("divide", "over", "under", "invalid")


class _State(NamedTuple):
    # The keywords of `np.errstate`.
    errors: Mapping[str, Any] = {}
    # The classes of warnings that are ignored. None: no block will restore the filters.
    ignored: tuple[type[Warning], ...] | None = None


def _quietly(state: _State, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    with ExitStack() as blocks:
        if state.errors:
            blocks.enter_context(np.errstate(**state.errors))
        if state.ignored:
            blocks.enter_context(warnings.catch_warnings())
            for category in state.ignored:
                warnings.simplefilter("ignore", category)
        return function(*arguments, **named)


class Quieting:
    """The blocks of one run."""

    def __init__(self) -> None:
        self._states = [_State()]
        self._ever_ignored: tuple[type[Warning], ...] = ()
        # By identity: each manager that the function has made, and its keywords.
        self._managers: dict[int, tuple[Any, Mapping[str, Any]]] = {}

    def manager(self, kind: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        made = kind(*arguments, **named)
        self._managers[id(made)] = made, named
        return made

    def knows(self, manager: Any) -> bool:
        return id(manager) in self._managers

    def enter(self, manager: Any) -> None:
        manager.__enter__()
        state, named = self._states[-1], self._managers[id(manager)][1]
        if type(manager) is not np.errstate:
            self._states.append(state._replace(ignored=state.ignored or ()))
            return
        errors = dict.fromkeys(_KINDS_OF_ERROR, named.get("all")) if named.get("all") else {}
        errors |= {key: how for key, how in named.items() if key != "all" and how is not None}
        self._states.append(state._replace(errors={**state.errors, **errors}))

    def leave(self, manager: Any, details: Sequence[Any]) -> None:
        self._states.pop()
        manager.__exit__(*details)

    def ignore(self, action: Any = None, category: Any = Warning, *rest: Any, **named: Any) -> bool:
        """Do as `warnings.simplefilter` does, if a block will undo it. Returns whether so."""
        state = self._states[-1]
        is_plain = type(action) is str and type(category) is type and not (rest or named)
        if state.ignored is None or not is_plain or action != "ignore":
            return False
        warnings.simplefilter("ignore", category)
        self._states[-1] = state._replace(ignored=(*state.ignored, category))
        self._ever_ignored += (category,)
        return True

    def for_pending(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For steps that have waited, perhaps past the end of the block that they stood in."""
        ignored = self._ever_ignored
        return partial(_quietly, _State({}, ignored), function) if ignored else function

    @property
    def wrapper(self) -> Callable[..., Any] | None:
        """It calls its first argument with the others, as if inside the blocks that are open."""
        state = self._states[-1]
        return partial(_quietly, state) if any(state) else None
