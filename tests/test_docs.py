"""The manual's examples run, its links lead somewhere, and its reference is whole and true."""

import inspect
import re
import runpy
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import typer.main

import tilewise as tw
import tilewise.onnx
from tilewise.cli.app import app

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]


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


def anchors(page):
    """As GitHub makes them of the headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text("utf-8")):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(\S+\.md)\)", PAGES[0].read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == [page.name for page in MANUAL]


def documented_entries():
    """The code in the first column of each table. `tw.OP` stands for the ops in the second."""
    entries = []
    for line in (ROOT / "docs/api.md").read_text("utf-8").splitlines():
        if line.startswith("| `"):
            first, second = (re.findall("`(.*?)`", cell) for cell in line.split("|")[1:3])
            is_for_ops = first[0].startswith("tw.OP(")
            entries += [first[0].replace("OP", op) for op in second] if is_for_ops else first
    return entries


def entry(name, value):
    """A function's name with its signature, less the annotations. For anything else, the name."""
    if not inspect.isroutine(value):
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return f"{name}{inspect.Signature(bare)}"


def returned_objects():
    """One of each kind of object that the public functions give to a user."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        wave (float[1, 255] x) => (float[1, 255] z) { z = Sin(x) }
    """)
    x = np.arange(255, dtype=np.float32)[None]
    kernel = tw.kernel(lambda x: x + 1)
    checked = tilewise.onnx.check(model, target="rk3588")
    legalized = tilewise.onnx.legalize(model, target="rk3588", calibration=[{"x": x}])
    (rewrite,) = legalized.rewrites
    return {
        "Kernel": kernel,
        "Plan": kernel.plan(x, target="ascend-a2"),
        "Model": tilewise.onnx.load(model),
        "CheckReport": checked,
        "Problem": checked.problems[0],
        "LegalizeReport": legalized,
        "Rewrite": rewrite,
        "Widening": rewrite.needs_16_bits,
        "Plot": rewrite.plot,
    }


def real_entries():
    for prefix, module in {"tw": tw, "tilewise.onnx": tilewise.onnx}.items():
        yield from (entry(f"{prefix}.{name}", getattr(module, name)) for name in module.__all__)
    yield from (entry(f"tw.{it}", getattr(tw, it)) for it in ("sum", "max", "min", "any", "all"))
    for kind, value in returned_objects().items():
        names = [name for name in dir(value) if not name.startswith("_")]
        assert names, kind
        for name in [*names, "__call__"] if callable(value) else names:
            yield entry(f"{kind}.{name}", getattr(value, name))
    report = tilewise.onnx.DeployReport
    yield from (f"DeployReport.{name}" for name in inspect.get_annotations(report))
    for file in (ROOT / "src").rglob("*.py"):
        yield from re.findall(r'"(TILEWISE_[A-Z_]+)"', file.read_text("utf-8"))


def test_the_api_reference_has_every_public_name_once_with_its_real_signature():
    documented, real = documented_entries(), set(real_entries())
    assert not real - set(documented), "Add these to docs/api.md, or make them private."
    assert sorted(documented) == sorted(real)


def test_the_page_on_the_command_line_has_every_command_and_flag():
    page = (ROOT / "docs/cli.md").read_text("utf-8")
    flags = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", page))
    for name, command in typer.main.get_command(app).commands.items():
        assert f"\n## {name}\n" in page
        assert {it for option in command.params for it in option.opts if it[0] == "-"} <= flags


def test_the_demos_kernel_agrees_with_numpy(capsys, monkeypatch):
    monkeypatch.setattr(tw, "set_num_threads", lambda count: None)
    runpy.run_path(str(ROOT / "examples/snake.py"), run_name="__main__")
    errors = re.findall(r"largest error (\S+)", capsys.readouterr().out)
    assert len(errors) == 2
    assert max(map(float, errors)) < 2e-6
