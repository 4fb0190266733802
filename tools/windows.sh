#!/usr/bin/env bash
# `make windows`: the tests that need no other toolchain, on Windows's Python under Wine.
# It needs Wine (Debian's wine and wine64), and micromamba to fetch that Python from conda-forge.
# Arguments replace the choice of tests.
set -euo pipefail
cd "$(dirname "$0")/.."

for program in wine micromamba; do
  command -v $program >/dev/null || { echo "make windows needs $program." >&2; exit 2; }
done

home=${WINDOWS_HOME:-$PWD/build/windows}
# NumPy crashes on Wine's own C runtime, so take Microsoft's, which comes with Python.
export WINEPREFIX=$home/wine WINEDEBUG=-all WINEDLLOVERRIDES=ucrtbase=n,b

if [ ! "$home/ready" -nt pyproject.toml ]; then
  rm -rf "$home/python"
  micromamba create --yes --quiet --prefix "$home/python" --platform win-64 \
    --channel conda-forge python=3.12
  # pip reads markers for the system that it runs on, so Windows's own needs are named.
  python3 -m pip install --quiet --no-compile --target "$home/python/Lib/site-packages" \
    --platform win_amd64 --python-version 3.12 --only-binary :all: \
    '.[test]' colorama tzdata
  rm -r "$home/python/Lib/site-packages/tilewise"
  # It crashes Wine 8, and Python does without it.
  rm "$home/python/DLLs/_wmi.pyd"
  wine winecfg -v win10
  touch "$home/ready"
fi

[ $# -gt 0 ] || set -- tests/{backends/test_same_bits.py,cli,ops,released,runtime,schedule,tracing}
# Under Wine, Python can't write to a file that it inherits, but can to a pipe.
PYTHONPATH=src WINEPATH="Z:$home/python/Library/bin" \
  wine "$home/python/python.exe" -m pytest --quiet -p no:cacheprovider "$@" </dev/null 2>&1 | cat
