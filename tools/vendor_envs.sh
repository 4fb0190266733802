#!/usr/bin/env bash
# Build the virtual environments of the vendor compilers that run with no chip:
# .venv-rknn (Rockchip, 1.5 GB) and .venv-qnn (Qualcomm, 450 MB). Their pins clash with ours.
# Usage: tools/vendor_envs.sh [rknn] [qnn]     An environment that is complete is left alone.
set -euo pipefail
cd "$(dirname "$0")/.."

install_rknn() {
    # Its own requirements would bring a GPU build of PyTorch.
    "$@" --no-deps rknn-toolkit2==2.5.0
    "$@" torch==2.13.0 numpy==1.26.4 onnx==1.18.0 onnxruntime==1.26.0 protobuf==4.25.4 \
        'setuptools<81' ml_dtypes psutil ruamel.yaml scipy tqdm fast-histogram \
        'opencv-python-headless<4.12'
}

install_qnn() {
    "$@" onnxruntime-qnn==2.7.0 onnx sympy
}

for vendor in ${*:-qnn rknn}; do
    environment=".venv-$vendor"
    if [[ ! -e "$environment/complete" ]]; then
        "${PYTHON:-python3}" -m venv "$environment"
        "install_$vendor" "$environment/bin/python" -m pip install --quiet --no-compile
        touch "$environment/complete"
    fi
done
