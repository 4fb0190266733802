"""Declare the op functions that are made from records, for editors and type checkers.

python -m tools.write_declarations
"""

import inspect
from pathlib import Path

from tilewise.ops.registry import OPS
from tilewise.runtime import functions

OUTPUT = Path(__file__).parents[1] / "src/tilewise/runtime/declarations.pyi"


def declarations() -> str:
    lines = ["# Written by tools/write_declarations.py.", "# fmt: off", "from typing import Any"]
    for name in sorted(name for name, op in OPS.items() if op.public):
        function = getattr(functions, name)
        signature = str(inspect.signature(function)).replace("typing.", "")
        lines += ["", f"def {name}{signature}:", f'    """{function.__doc__}"""']
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(declarations())
