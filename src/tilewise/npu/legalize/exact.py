"""Former names."""

from tilewise.npu.legalize.building import replace_nodes
from tilewise.npu.legalize.decompose import Decomposition as ExactRewrite
from tilewise.npu.legalize.decompose import decompose as exact_rewrite
from tilewise.npu.legalize.opset import fit_opset

__all__ = ["ExactRewrite", "exact_rewrite", "fit_opset", "replace_nodes"]
