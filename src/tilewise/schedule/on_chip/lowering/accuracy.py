"""Warnings: where a chip's results may be less accurate than Tilewise's own."""

from collections.abc import Iterable

from tilewise.ir.dtypes import FLOAT16
from tilewise.ir.node import Node
from tilewise.ops.registry import OPS, Precision
from tilewise.ops.traced import CAST
from tilewise.targets.deployment import deploy
from tilewise.targets.target import Target
from tilewise.targets.tile_rules import TileOp

_LARGEST_FLOAT16 = 65_504


class Accuracy:
    """Collects op names under each warning, so that each is given once."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._ops: dict[str, dict[str, None]] = {}

    def warnings(self) -> tuple[str, ...]:
        return tuple(f"{', '.join(names)}: {text}" for text, names in self._ops.items())

    def _warn(self, name: str, text: str) -> None:
        self._ops.setdefault(text, {})[name] = None

    def native(
        self, name: str, tile_op: TileOp, args: Iterable[Node], precision: Precision
    ) -> None:
        chip, tiles = self._target.name, self._target.tiles
        if tile_op.caveat:
            self._warn(name, f"on {chip} it {tile_op.caveat}.")
        limit = tile_op.accurate_within
        if limit is not None and not (limit >= _LARGEST_FLOAT16 and all(map(_is_float16, args))):
            self._warn(
                name,
                f"on {chip}, accurate only within ±{limit:,.0f}; Tilewise's own holds for every "
                "input. Reduce larger arguments first.",
            )
        if tile_op.precision_flag and precision != "fast" and tiles and not tiles.high_precision:
            self._warn(
                name,
                f"{chip} has only the bare instruction (INTRINSIC), which may be less accurate "
                f'than precision "{precision}".',
            )
        if precision == "exact" and name in OPS and OPS[name].precise:
            self._warn(name, f'not correctly rounded on {chip}, so precision "exact" is not met.')

    def composed(self, name: str) -> None:
        self._warn(
            name,
            f"built from other ops on {self._target.name}, so Tilewise's error bounds don't hold.",
        )

    def summed(self, name: str) -> None:
        self._warn(
            name,
            f"accumulated in float32 on {self._target.name}, in an order that depends on the tile, "
            "so Tilewise's error bounds don't hold.",
        )

    def demoted(self, name: str) -> None:
        self._warn(name, f"computed in float32, since {self._target.name} has no float64.")

    def tabulated(self, name: str) -> None:
        onnx = OPS[name].onnx
        if onnx and self._target.takes_onnx:
            deployment = deploy(self._target)
            if deployment.judge(onnx).is_problem:
                self._warn(
                    name,
                    f"planned as a table, but {deployment.toolchain} does not run it on the NPU. "
                    "See: tilewise check",
                )


def _is_float16(node: Node) -> bool:
    return FLOAT16 in (node.dtype, node.args[0].dtype if node.op == CAST else None)
