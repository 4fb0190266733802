"""What a network costs, for each element of its input."""

from dataclasses import dataclass

from tilewise.npu.fitting.layers import Layer
from tilewise.targets.target import Scheme

# A node's fixed overhead, as the number of values per element that would take as long to write.
_NODE_OVERHEAD = 1


@dataclass(frozen=True)
class Cost:
    """`written` counts the values of all tensors, and `widest` those of the largest one."""

    nodes: int
    written: int
    widest: int

    @property
    def weight(self) -> int:
        """One number to rank by. Element-wise work on an NPU is bound by memory traffic."""
        return self.written + _NODE_OVERHEAD * self.nodes


def cost_of(output: Layer, scheme: Scheme) -> Cost:
    layers = output.network()
    fused = bool(scheme.fuses_conv_clip)
    stored = [layer for layer in layers if not (fused and layer.is_clipped_convolution())]
    widths = [layer.width for layer in stored]
    return Cost(len(layers), sum(widths), max(widths))
