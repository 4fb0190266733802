"""Former names."""

from tilewise.npu.legalize.building import replace_nodes
from tilewise.npu.legalize.opset import fit_opset
from tilewise.npu.legalize.substitution import Substitution as ExactRewrite
from tilewise.npu.legalize.substitution import propose_substitution as exact_rewrite
from tilewise.npu.legalize.substitution import rewrite_exactly

__all__ = ["ExactRewrite", "exact_rewrite", "fit_opset", "replace_nodes", "rewrite_exactly"]
