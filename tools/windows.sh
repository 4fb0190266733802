#!/usr/bin/env bash
# `make windows`: Windows's Python under Wine must give Linux's bits, and pass the kernel tests.
# It needs Wine (Debian's wine and wine64), and micromamba to fetch that Python from conda-forge.
# Arguments replace the choice of tests.
set -euo pipefail
cd "$(dirname "$0")/.."

for program in wine micromamba ld; do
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
  # Wine 8 lacks this library, whose one function every extension written in Rust needs.
  printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' \
    >"$home/random.def"
  ld -m i386pep --dll -e 0 "$home/random.def" -o "$home/python/bcryptprimitives.dll"
  wine winecfg -v win10
  touch "$home/ready"
fi

# Under Wine, Python can't write to a file that it inherits, but can to a pipe.
windows_python() {
  PYTHONPATH="Z:$PWD/src" WINEPATH="Z:$home/python/Library/bin" \
    wine "$home/python/python.exe" "$@" </dev/null 2>&1 | cat
}

if [ $# = 0 ]; then
  "${PYTHON:-python3}" -m tools.bits write "$home/linux.npz"
  windows_python -m tools.bits compare "Z:$home/linux.npz"
  set -- tests/{codegen/test_same_bits.py,cli,released,runtime,schedule,frontends/python}
fi
windows_python -m pytest --quiet -p no:cacheprovider "$@"
