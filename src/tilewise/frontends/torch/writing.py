"""The graph that runs: sizes as arithmetic, new tensors, and quick calls of PyTorch's ops."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from tilewise.frontends.torch.program import value_of
from tilewise.frontends.torch.running import ruler
from tilewise.interop.torch import compat
from tilewise.interop.torch.entries import new_tensor

aten = torch.ops.aten

# A call through `torch.ops` takes microseconds more.
_FUNCTIONS = {
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten.cat.default: torch.cat,
}
_METHODS = {
    aten.t.default: "t",
    aten.view.default: "view",
    aten.transpose.int: "transpose",
    aten.permute.default: "permute",
    aten.unsqueeze.default: "unsqueeze",
    aten.expand.default: "expand",
    aten.select.int: "select",
    aten.sym_size.int: "size",
}

_view_of = compat.reinterpreter()


class Writer:
    def __init__(self, original: Any) -> None:
        self.graph = torch.fx.Graph()
        # By a symbol's name, the argument that is it, or one that has it and the axis.
        self._symbols: dict[str, tuple[Any, int | None]] = {}
        self._once: dict[tuple[str, str], Any] = {}
        self.arguments: dict[Any, Any] = {}
        for node in original.find_nodes(op="placeholder"):
            self.arguments[node] = made = self.graph.node_copy(node)
            if isinstance(value := value_of(node), torch.SymInt):
                self._symbols[str(value)] = made, None
            elif torch.is_tensor(value) and value.layout == torch.strided and not value.is_nested:
                for axis, size in enumerate(value.shape):
                    self._symbols.setdefault(str(size), (made, axis))

    def knows(self, numbers: Iterable[Any]) -> bool:
        """Whether these integers follow from the arguments' sizes."""
        return all(
            str(number) in self._symbols or self._symbols.keys() >= set(compat.symbols_in(number))
            for number in numbers
            if not isinstance(number, int)
        )

    def knows_layout(self, tensor: Any) -> bool:
        return self.knows((*tensor.shape, *tensor.stride(), tensor.storage_offset()))

    def number(self, number: Any) -> Any:
        if isinstance(number, int):
            return number
        if str(number) in self._symbols:
            return self._symbol(str(number))
        if not (names := compat.symbols_in(number)):
            return compat.hint_of(number)
        return self._only_once(
            ("number", str(number)),
            lambda: self.call(compat.formula_of(number), *map(self._symbol, names)),
        )

    def _symbol(self, name: str) -> Any:
        argument, axis = self._symbols[name]
        if axis is None:
            return argument
        return self._only_once(
            ("number", name), lambda: self.graph.call_method("size", (argument, axis))
        )

    def ruler(self, size: Any, made: Any) -> Any:
        return self._only_once(("ruler", str(size)), lambda: self.call(ruler, made))

    def _only_once(self, key: tuple[str, str], make: Callable[[], Any]) -> Any:
        if key not in self._once:
            self._once[key] = make()
        return self._once[key]

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.graph.call_function(function, arguments)

    def _layout(self, tensor: Any) -> list[tuple[Any, ...]]:
        return [tuple(map(self.number, sizes)) for sizes in (tensor.shape, tensor.stride())]

    def new(self, tensor: Any) -> Any:
        """An empty tensor that lies as the traced one does."""
        return self.call(new_tensor, *self._layout(tensor), tensor.dtype)

    def view(self, base: Any, tensor: Any) -> Any:
        """Any chain of views in one step. The base starts its memory, and lies as it was traced."""
        layout = *self._layout(tensor), self.number(tensor.storage_offset())
        return self._only_once(
            ("view", str((base, layout))), lambda: self.call(_view_of, base, *layout)
        )

    def copy(self, node: Any, made: Callable[[Any], Any]) -> Any:
        if node.op != "call_function" or not (node.target in _FUNCTIONS or node.target in _METHODS):
            return self.graph.node_copy(node, made)
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), made)
        if node.target in _METHODS:
            return self.graph.call_method(_METHODS[node.target], args, kwargs)
        return self.graph.call_function(_FUNCTIONS[node.target], args, kwargs)
