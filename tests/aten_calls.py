"""Calls of every ATen op that the back end of torch.compile fuses, made from the ops' schemas.

The ops come from the tables of rules and of decompositions, so a new entry there is called too.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch._inductor.inductor_prims  # It defines prims.fma.

from tilewise.frontends.torch.decompositions import decompositions
from tilewise.frontends.torch.lowering import RULES


class Call(NamedTuple):
    op: Any
    # By the names in the schema.
    arguments: dict[str, Any]

    def __call__(self) -> Any:
        return self.op(**self.arguments)

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(f'{k}={_described(v)}' for k, v in self.arguments.items())})"

    def given(self, /, **changes: Any) -> "Call":
        return Call(self.op, self.arguments | changes)


def _described(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_described, value))}]"
    if not isinstance(value, torch.Tensor):
        return repr(value)
    form = f"{tuple(value.shape)}@{value.stride()}" if value.ndim else f"({value.item()})"
    return f"{str(value.dtype).removeprefix('torch.')}{form}".replace(" ", "")


def fused_ops() -> list[Any]:
    ops = set(decompositions())
    for name in RULES:
        namespace, packet_name, *overloads = name.split(".")
        packet = getattr(getattr(torch.ops, namespace), packet_name)
        ops.update(getattr(packet, overload) for overload in overloads or packet.overloads())
    return sorted(filter(_is_in_graphs, ops), key=str)


def _is_in_graphs(op: Any) -> bool:
    """Not among them are `out=` forms, TorchScript's ops on numbers, and mere spellings."""
    if op._schema.is_mutable or not torch._C._dispatch_has_kernel(op.name()):
        return False
    return not op._can_decompose() or op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)


def names_of(op: Any, *types: str) -> list[str]:
    """The arguments of these types of the schema, be they optional or not."""
    return [
        argument.name
        for argument in op._schema.arguments
        if any(str(argument.type) in (kind, f"Optional[{kind}]") for kind in types)
    ]


def call_of(op: Any, make: Callable[[str], Any], numbers: Iterator[Any]) -> Call:
    """A call on tensors of three or more axes, which `make` gives by the argument's name."""
    arguments = {name: make(name) for name in names_of(op, "Tensor")}
    model = next(iter(arguments.values()), None)
    model = make("self") if model is None else model
    known = _usual_arguments(model, make) | _own_arguments(op, model, make)
    for argument in op._schema.arguments:
        name = argument.name
        if name in known:
            arguments[name] = known[name]() if callable(known[name]) else known[name]
        elif name in names_of(op, "number", "float"):
            arguments[name] = next(numbers)
        elif name not in arguments and not argument.has_default_value():
            raise KeyError(f"Give a value for {name!r} of {op} in tests/aten_calls.py.")
    if "dim" in names_of(op, "List[int]"):
        arguments["dim"] = [arguments["dim"]]
    return Call(op, arguments)


def _usual_arguments(model: Any, make: Callable[[str], Any]) -> Mapping[str, Any]:
    shape = list(model.shape)
    return {
        "condition": lambda: make("condition") > 0,
        "mask": lambda: make("mask") > 0,
        "tensors": lambda: [model, make("other")],
        **dict.fromkeys(("is_result", "self_is_result", "half_to_float"), False),
        **dict.fromkeys(("training", "train"), True),
        **dict.fromkeys(("dim", "dim0", "index", "split_size"), 1),
        **dict.fromkeys(("size", "input_sizes"), shape),
        "dim1": 2,
        "device": torch.device("cpu"),
        "physical_layout": list(reversed(range(len(shape)))),
        "dims": [1, 0, *range(2, len(shape))],
        "split_sizes": [1, shape[1] - 1],
        "normalized_shape": shape[-1:],
        "output_mask": [True] * 3,
        "input_dtype": model.dtype,
        "reduction": 0,
        "rounding_mode": "floor",
    }


def _own_arguments(op: Any, model: Any, make: Callable[[str], Any]) -> Mapping[str, Any]:
    name, shape = op.overloadpacket.__name__, list(model.shape)

    def positive(*sizes: int) -> Any:
        return (torch.rand(sizes) + 0.5).to(model.dtype)

    if "batch_norm" in name:
        vectors = ("weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd")
        return {vector: positive(shape[1]) for vector in vectors}
    if "layer_norm" in name:
        statistics = {key: positive(*shape[:-1], 1) for key in ("mean", "rstd")}
        return statistics | {key: positive(shape[-1]) for key in ("weight", "bias")}
    if "group_norm" in name:
        sizes = {"N": shape[0], "C": shape[1], "HxW": model[0, 0].numel(), "group": 2}
        statistics = {key: positive(shape[0], 2) for key in ("mean", "rstd")}
        return sizes | statistics | {key: positive(shape[1]) for key in ("weight", "bias")}
    if name.startswith("nll_loss"):
        scores = model.reshape(-1, shape[-1])
        return {
            "self": scores,
            "target": torch.randint(shape[-1], scores.shape[:1]),
            "weight": positive(shape[-1]),
            "ignore_index": 1,
            "grad_output": positive(len(scores)),
            "total_weight": positive(),
        }
    if name in ("mm", "addmm"):
        weights = make("mat2").reshape(-1, shape[-1])[:, :2]
        first = "self" if name == "mm" else "mat1"
        factors = {"self": positive(len(weights)), "beta": 1, "alpha": 1, "mat2": weights.T}
        return factors | {first: positive(1, 2)}
    places = torch.randint(shape[1], (3,))
    return {
        "embedding": {"weight": lambda: model.reshape(shape[1], -1), "indices": places},
        "index_select": {"index": places},
        "index": {"indices": [None, places]},
        "gather": {"index": torch.randint(shape[1], shape)},
        **{
            scatter: {"index": torch.randint(shape[1], (shape[0], 1, *shape[2:]))}
            for scatter in ("scatter", "scatter_add")
        },
        "arange": {"start": 2, "end": 11, "step": 3},
        "constant_pad_nd": {"pad": [2, 1, -1, 1]},
        "slice_scatter": {"src": lambda: make("src")[:, 1:], "start": 1},
        "select_scatter": {"src": lambda: make("src")[:, 0]},
        "glu_backward": {"grad_output": lambda: model[:, : shape[1] // 2]},
        "t": {"self": lambda: model[(0,) * (model.ndim - 2)]},
        "expand": {"size": [2, *shape]},
        "slice": {"start": 1},
        "slice_backward": {"start": 0, "end": shape[1], "step": 1},
        "select_backward": {"input_sizes": [shape[0], 3, *shape[1:]]},
        "masked_fill": {"value": lambda: positive()} if op._overloadname == "Tensor" else {},
        "fill": {"value": lambda: positive()} if op._overloadname == "Tensor" else {},
        "convert_element_type": {"dtype": torch.float64},
        "_to_copy": {"dtype": torch.float64},
        **{made: {"dtype": model.dtype} for made in ("full", "zeros", "ones", "scalar_tensor")},
    }.get(name, {})
