"""Old names for `tilewise.onnx.loader`."""

import onnx
import onnx_ir as ir

from tilewise.onnx.loader import _name_nodes as name_nodes
from tilewise.onnx.loader import annotate, load_model

__all__ = ["annotate", "name_nodes", "prepare"]


def prepare(proto: onnx.ModelProto) -> ir.Model:
    return annotate(load_model(proto))
