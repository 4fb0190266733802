"""A stand-in for rknn-toolkit2, which `install` lays out as a package for the real worker to load.

It builds each node as a layer, logged in the toolkit's format. A node's name says what happens.
"""

import json
import logging
import os
import shutil
import sys
import time
from pathlib import Path

import onnx
from onnx.reference import ReferenceEvaluator


def install(folder, monkeypatch):
    """The Python to give as the vendor's."""
    (folder / "rknn").mkdir()
    shutil.copy(__file__, folder / "rknn" / "api.py")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return sys.executable


class RKNN:
    wide = ()
    is_damaged = False  # As a heap is, for all later builds in the process.

    def __init__(self, verbose):
        print("I rknn-toolkit2 version: 9.9.1")

    def config(self, target_platform, quantized_dtype, disable_rules):
        self.platform, self.disabled = target_platform, disable_rules

    def load_onnx(self, path):
        self.model = onnx.load(path)
        return 0

    def build(self, do_quantization, dataset):
        for index, node in enumerate(self.model.graph.node):
            print(f"I at {node.name}", flush=True)
            RKNN.is_damaged |= node.name == "damage"
            if node.name == "crash" or (node.name == "victim" and RKNN.is_damaged):
                os._exit(134)
            if node.name == "hang":
                time.sleep(600)
            if node.name == "refuse":
                raise ValueError(f"Traceback:\n  ...\nValueError: not for {self.platform}!")
            if node.name == "misfused" and "fuse_it" not in self.disabled:
                logging.getLogger("rknnLogger").warning("You can add disable_rules=['fuse_it']")
                raise ValueError("A rule has failed.")
            if node.name == "unlowered":
                print("E RKNN: No lowering found for: unlowered")
            place = "CPU" if node.name.startswith("cpu") else "NPU"
            print(
                f"D RKNN: [09:05:55.198] {index}    {node.op_type}   INT8   {place}   (1,8),(4)  "
                f"(1,8)    10/1000/1000     3      {node.op_type}:{node.name}#1    "
            )
            if node.name == "turned":
                print(
                    "D RKNN: [09:05:55.198] 99    Transpose   INT8   CPU   (1,8)  "
                    "(1,8)    0/0/0     3      Transpose:turned_tp    "
                )
        return 0

    def hybrid_quantization_step1(self, dataset):
        """As the toolkit does, it renames the tensors and the nodes."""
        renamed = onnx.load("model.onnx")
        inner = {name for node in renamed.graph.node for name in node.output}
        inner -= {value.name for value in renamed.graph.output}
        for node in renamed.graph.node:
            node.name += "#2"
            for names in (node.input, node.output):
                names[:] = [f"{name}_rs" if name in inner else name for name in names]
        onnx.save(renamed, "model.model")
        entries = (f"    {node.output[0]}:\n        dtype: int8\n" for node in renamed.graph.node)
        text = "custom_quantize_layers: {}\nquantize_parameters:\n" + "".join(entries)
        Path("model.quantization.cfg").write_text(text)
        return 0

    def hybrid_quantization_step2(self, model, data, config):
        if hasattr(self, "model"):
            raise ValueError("The model already exists.")
        first, _, rest = Path(config).read_text().partition("\n")
        self.model, self.wide = onnx.load(model), json.loads(first.partition(":")[2])
        return self.build(True, None) if all(f"    {name}:" in rest for name in self.wide) else -1

    def export_rknn(self, path):
        Path(path).write_text(" ".join(node.op_type for node in self.model.graph.node))
        return 0

    def init_runtime(self):
        """It takes no target, so naming a device would be an error."""
        return 0

    def inference(self, inputs, data_format):
        for node in self.model.graph.node:
            if node.name.endswith("simulator_crash"):
                os._exit(139)
            if node.name.endswith("simulator_hang"):
                time.sleep(600)
        names = [value.name for value in self.model.graph.input]
        return ReferenceEvaluator(self.model).run(None, dict(zip(names, inputs, strict=True)))

    def release(self):
        pass
