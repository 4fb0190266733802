"""Build a one-node Sin model, an input for it, and its calibration data.

    python examples/sin_model.py FOLDER [--compare RESULT.npz]

This is the model of github.com/AXERA-TECH/pulsar2-docs/issues/9. Pulsar2 3.3 fails to build it for
AX620E, and in uint8 one step of its input is about a radian.
"""

import argparse
import io
import tarfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

LENGTH = 255
SAMPLE_COUNT = 10


def sin_model() -> onnx.ModelProto:
    graph = helper.make_graph(
        [helper.make_node("Sin", ["x"], ["z"], name="/Sin")],
        "sin",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, LENGTH])],
        [helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, [1, LENGTH])],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6)


def write_calibration(path: Path, sample: bytes) -> None:
    with tarfile.open(path, "w") as archive:
        for index in range(SAMPLE_COUNT):
            member = tarfile.TarInfo(f"{index}.npy")
            member.size = len(sample)
            archive.addfile(member, io.BytesIO(sample))


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the Sin model and its data.")
    parser.add_argument("folder", type=Path, help="where the three files go")
    parser.add_argument("--compare", type=Path, help="only compare this result with the true sine")
    arguments = parser.parse_args()
    folder = arguments.folder
    if arguments.compare:
        true = np.sin(np.load(folder / "x.npy").astype(np.float64))
        error = np.abs(np.load(arguments.compare)["z"] - true).max()
        print(f"It is within {error:.2g} of the true sine.")
        return
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(sin_model(), folder / "sin.onnx")
    np.save(folder / "x.npy", np.arange(LENGTH, dtype=np.float32).reshape(1, LENGTH))
    write_calibration(folder / "input_data.tar", (folder / "x.npy").read_bytes())
    print(f"Wrote sin.onnx, x.npy and input_data.tar to {folder}")


if __name__ == "__main__":
    main()
