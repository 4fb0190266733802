"""Linking exported objects into a C program, and running it here or under qemu."""

import re
import shutil
import subprocess
from typing import NamedTuple

import numpy as np
import pytest

from tilewise.codegen.llvm.machine import host

STRICT = ("-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror")
_GUARD = b"\xa5" * 64


class Toolchain(NamedTuple):
    target: str
    compiler: tuple[str, ...]
    runner: tuple[str, ...] = ()

    def run(self, folder, *sources):
        """The program's standard output. It is linked without libm."""
        build = [*self.compiler, *STRICT, "-I", folder, *sources, "-o", folder / "program"]
        built = subprocess.run(build, capture_output=True, text=True)
        assert built.returncode == 0 and not built.stderr, built.stderr
        command = [*self.runner, folder / "program"]
        return subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout


def _where_installed(toolchain, *, runs=True):
    tools = [toolchain.compiler[0], *toolchain.runner[:1]]
    missing = pytest.mark.skipif(
        not (runs and all(map(shutil.which, tools))), reason=f"needs {' and '.join(tools)}"
    )
    return pytest.param(toolchain, marks=missing, id=toolchain.target)


NATIVE = _where_installed(Toolchain("cpu", ("cc",)), runs=host().is_arm or host().has("avx2"))
ARM = _where_installed(
    Toolchain(
        "aarch64", ("aarch64-linux-gnu-gcc", "-static"), ("qemu-aarch64", "-cpu", "cortex-a53")
    )
)


class Call(NamedTuple):
    """`outputs` are arrays of the expected dtypes and shapes; an input may be None, for NULL."""

    name: str
    inputs: list
    outputs: list
    has_workspace: bool = False


_PRELUDE = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static FILE *data;

static void *next(size_t size) {
    void *block = malloc(size + 1);
    if (fread(block, 1, size, data) != size) exit(1);
    return block;
}
"""


def run_calls(toolchain, folder, calls):
    """Each call's outputs, from one program that links every object in the folder."""
    body, data = [], []

    def block(content):
        body.append(f"void *p{len(data)} = next({len(content)});")
        data.append(content)
        return f"p{len(data) - 1}"

    for name, inputs, outputs, has_workspace in calls:
        sources = ["NULL" if it is None else block(it.tobytes()) for it in inputs]
        targets = [block(bytes(it.nbytes) + _GUARD) for it in outputs]
        last = f", malloc({name.upper()}_WORKSPACE_BYTES)" * has_workspace
        body.append(f"{name}({', '.join(sources + targets)}, {outputs[0].size}{last});")
        for target, array in zip(targets, outputs, strict=True):
            body.append(f"fwrite({target}, 1, {array.nbytes + len(_GUARD)}, stdout);")
    includes = "".join(f'#include "{path.name}"\n' for path in folder.glob("*.h"))
    main = 'int main(void) {\ndata = fopen("data", "rb");\n' + "\n".join(body) + "\n}\n"
    (folder / "main.c").write_text(_PRELUDE + includes + main)
    (folder / "data").write_bytes(b"".join(data))
    printed = memoryview(toolchain.run(folder, folder / "main.c", *folder.glob("*.o")))

    def take(like):
        nonlocal printed
        content, printed = printed[: like.nbytes], printed[like.nbytes :]
        guard, printed = printed[: len(_GUARD)], printed[len(_GUARD) :]
        assert guard == _GUARD, "the function wrote past its output"
        return np.frombuffer(content, like.dtype).reshape(like.shape)

    return [[take(like) for like in call.outputs] for call in calls]


def symbols(path):
    """An object's global symbols: those that it defines, and those that it needs."""
    listing = subprocess.run(["readelf", "-sW", path], capture_output=True, text=True).stdout
    found = re.findall(r"(?:GLOBAL|WEAK) +\w+ +(\w+) (\S+)", listing)
    return [{name for section, name in found if (section == "UND") == it} for it in (False, True)]
