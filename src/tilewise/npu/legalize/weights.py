"""Keep a large model's weights in a temporary file, while onnxruntime holds a copy of its own."""

import gc

import onnx
import onnx_ir as ir

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.datasets.samples import Spool

# Smaller models are not worth the file, nor smaller tensors a read each time they are used.
_LARGE_MODEL_BYTES, _LARGE_TENSOR_BYTES = 1 << 26, 1 << 16


def spool_weights(model: ir.Model) -> None:
    """A parsed file is freed only as a whole, so every tensor has to leave it."""
    stored = [value for graph in model.graphs() for value in graph.initializers.values()]
    tensors = (value.const_value for value in stored)
    if sum(it.nbytes for it in tensors if it is not None) < _LARGE_MODEL_BYTES:
        return
    spool: Spool[Array] = Spool()

    def moved(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING or tensor.nbytes < _LARGE_TENSOR_BYTES:
            copy = onnx.TensorProto()
            copy.CopyFrom(ir.serde.serialize_tensor(tensor))
            return ir.serde.deserialize_tensor(copy)
        index, dtype = len(spool), tensor.dtype
        spool.append(tensor.numpy())
        return ir.LazyTensor(
            lambda: ir.tensor(spool[index], dtype),
            dtype,
            ir.Shape(tensor.shape.numpy()),
            name=tensor.name,
            doc_string=tensor.doc_string,
        )

    for value in stored:
        if value.const_value is not None:
            value.const_value = moved(value.const_value)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, moved(attribute.as_tensor()))
    gc.collect()  # Graphs have cycles, and a change of opset leaves one behind.
