"""Print pip constraints that hold each dependency at the lower bound that pyproject.toml gives it.

    python -m tools.lower_bounds > constraints.txt

The pins are exact, so pip refuses a bound that another dependency rules out.
"""

import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parent.parent / "pyproject.toml"


def lower_bounds(pyproject: str) -> list[str]:
    """Pins for the requirements that have a lower bound, those of the extras too."""
    project = tomllib.loads(pyproject)["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    bounded = {requirement for group in groups for requirement in group if ">=" in requirement}
    return sorted(requirement.replace(">=", "==") for requirement in bounded)


if __name__ == "__main__":
    print(*lower_bounds(PYPROJECT.read_text(encoding="utf-8")), sep="\n")
