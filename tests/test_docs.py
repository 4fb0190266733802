"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

import tilewise as tw

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        try:
            exec(compile(block, str(page), "exec"), namespace)
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            pytest.skip("The rest of the page needs PyTorch.")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_the_demos_kernel_agrees_with_numpy(capsys, monkeypatch):
    monkeypatch.setattr(tw, "set_num_threads", lambda count: None)
    runpy.run_path(str(ROOT / "examples/snake.py"), run_name="__main__")
    errors = re.findall(r"largest error (\S+)", capsys.readouterr().out)
    assert len(errors) == 2
    assert max(map(float, errors)) < 2e-6
