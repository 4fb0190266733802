"""Build model.onnx for Rockchip's NPU, as settings.json says. It needs rknn-toolkit2, and no chip.

    python build.py

The model, the settings and dataset.txt lie beside this script, and model.rknn is written there.
"""

from __future__ import annotations

import io
import json
import logging
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from rknn.api import RKNN
from rknn_mix import HYBRID_FILES, write_mix

BUILT = "model.rknn"
# float16 is built with quantization off.
QUANTIZED_DTYPES = {"int8": "w8a8", "int16": "w16a16i_dfp", "float16": "w8a8"}
LOGGER = logging.getLogger("rknnLogger")
FAILED_RULE = re.compile(r"add disable_rules=\['(\w+)'\]")


class StepError(RuntimeError):
    """The toolkit's log has the cause."""


def require(status: int, step: str) -> None:
    if status != 0:
        raise StepError(f"{step} failed.")


def build(toolkit: Any, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Build from the files in the working folder.

    Returns the toolkit that holds the result, and the mix under the toolkit's own names.
    One of its fusions may fail on a valid model, as on attention with constant queries. The
    build then starts again without that rule.
    """
    disabled: list[str] = []
    while True:
        log = io.StringIO()
        LOGGER.addHandler(handler := logging.StreamHandler(log))
        try:
            return build_without(toolkit, settings, disabled)
        except ValueError:
            rules = FAILED_RULE.findall(log.getvalue())[::-1]
            if not rules or rules[0] in disabled:
                raise
            disabled.append(rules[0])
            toolkit.release()
            toolkit = RKNN(verbose=True)
        finally:
            LOGGER.removeHandler(handler)


def build_without(
    toolkit: Any, settings: dict[str, Any], rules: list[str]
) -> tuple[Any, dict[str, Any]]:
    dtype = QUANTIZED_DTYPES.get(settings["dtype"], settings["dtype"])
    toolkit.config(target_platform=settings["platform"], quantized_dtype=dtype, disable_rules=rules)
    require(toolkit.load_onnx("model.onnx"), "load_onnx")
    if not settings["mix"]:
        require(toolkit.build(settings["quantize"], dataset="dataset.txt"), "build")
        return toolkit, {}
    require(toolkit.hybrid_quantization_step1(dataset="dataset.txt"), "hybrid step 1")
    mix: dict[str, Any] = write_mix(settings["mix"]["custom_quantize_layers"])
    toolkit.release()
    toolkit = RKNN(verbose=True)  # The second step refuses one that has loaded a model.
    require(toolkit.hybrid_quantization_step2(*HYBRID_FILES), "hybrid step 2")
    return toolkit, mix


def main() -> None:
    folder = Path(__file__).resolve().parent
    settings = json.loads((folder / "settings.json").read_text())
    with tempfile.TemporaryDirectory() as scratch:  # The toolkit leaves files wherever it runs.
        os.chdir(shutil.copytree(folder, Path(scratch, "stage")))
        toolkit, _ = build(RKNN(verbose=True), settings)
        require(toolkit.export_rknn(BUILT), "export_rknn")
        toolkit.release()
        shutil.copyfile(BUILT, folder / BUILT)
        os.chdir(folder)
    print("Wrote", BUILT)


if __name__ == "__main__":
    main()
