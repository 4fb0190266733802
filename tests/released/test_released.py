"""What releases have offered and stored. Never write the files beside this one anew."""

import importlib
import inspect
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer.main

import tilewise as tw
import tilewise.onnx
from tests.helpers import cli, make_model, node
from tilewise.cli.app import app
from tilewise.frontends.python.forms.registry import _COMPOSITIONS
from tilewise.frontends.python.untyped import _STEPS
from tilewise.ops.along.registry import AXIS_OPS
from tilewise.ops.registry import OPS

HERE = Path(__file__).parent
X = np.linspace(-4, 4, 24, dtype=np.float32).reshape(2, 3, 4)
FEEDS = {"x": X, "scale": np.array([0.05, 0.1, 0.2], np.float32)}


def frozen_model():
    """It has attributes, scalar and array constants, a view of an input and a dynamic axis."""
    nodes = [
        node("Mul", "x gain", "scaled"),
        node("Sin", "scaled", "wave"),
        node("Pow", "wave two", "square"),
        node("Elu", "scaled", "elu", alpha=0.5),
        node("Gelu", "elu", "gelu", approximate="tanh"),
        node("Clip", ["gelu", "", "limit"], "clipped"),
        node("Add", "clipped square", "y"),
        node("QuantizeLinear", "y scale", "codes", axis=1),
    ]
    constants = {"gain": X[0, 0], "two": np.int64(2), "limit": np.float32(3)}
    outputs = {"y": ["batch", 3, 4], "codes": ("uint8", ["batch", 3, 4])}
    return make_model(nodes, {"x": ["batch", 3, 4], "scale": [3]}, outputs, constants, opset=21)


def test_a_pickled_onnx_model_still_runs():
    frozen = pickle.loads((HERE / "model_1.pickle").read_bytes())
    expected = tilewise.onnx.load(frozen_model(), precision="exact").run(FEEDS)
    for model in (frozen, pickle.loads(pickle.dumps(frozen))):
        results = model.run(FEEDS)
        assert list(results) == ["y", "codes"]
        for name, result in results.items():
            np.testing.assert_array_equal(result, expected[name], strict=True)


def test_a_deployed_folder_still_runs_and_may_be_replaced(tmp_path):
    """It holds a lookup, a MatMul, and a Mod that has an object."""
    folder = shutil.copytree(HERE / "deployed_1", tmp_path / "deployed")
    np.save(tmp_path / "ids.npy", ids := np.array([[3, 1]]))
    assert cli("run", folder, "--input", tmp_path / "ids.npy", "-o", tmp_path / "y.npz").status == 0
    table, weights = X.reshape(6, 4), X.reshape(6, 4)[:4] / 4
    product = table[ids] @ weights
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npz")["y"], np.fmod(product, 99 + product), 1e-5
    )
    model = make_model([node("Relu", "x", "y")], {"x": [2, 3, 4]}, {"y": [2, 3, 4]})
    assert tilewise.onnx.deploy(model, target="ax650", calibration=[{"x": X}], directory=folder).ok


def snake(x, alpha, shift):
    return x + tw.sin(alpha * x) ** 2 / alpha + shift


def test_a_saved_pytorch_program_still_runs_and_trains():
    torch = pytest.importorskip("torch")
    x, alpha = torch.from_numpy(X).requires_grad_(), torch.linspace(0.5, 2, 4)
    # The first call on a tensor registers the operator.
    expected = tw.kernel(snake, precision="exact")(x, alpha, 0.25)
    result = torch.export.load(HERE / "program_1.pt2").module()(x, alpha)
    assert torch.equal(result, expected)
    [ours], [theirs] = (torch.autograd.grad(it.sum(), x) for it in (result, expected))
    assert torch.equal(ours, theirs)


def interface():
    """The parameters of each public function, and the flags of each command."""
    kernel = tw.kernel(snake)
    plan = kernel.plan(X, X, 0.25, target="ascend-a2")
    owners = {"tw": (tw, tw.__all__), "onnx": (tilewise.onnx, tilewise.onnx.__all__)}
    owners |= {"Kernel": (kernel, ["plan", "source", "export"]), "Plan": (plan, ["run"])}
    found = {
        f"{prefix}.{name}": [
            f"{it.kind.name} {it.name}" for it in inspect.signature(member).parameters.values()
        ]
        for prefix, (owner, names) in owners.items()
        for name in names
        if inspect.isroutine(member := getattr(owner, name))
    }
    for name, command in typer.main.get_command(app).commands.items():
        found[f"tilewise {name}"] = [flag for it in command.params for flag in it.opts]
    return found


def test_every_released_function_parameter_and_flag_is_still_there():
    current = interface()
    for line in (HERE / "interface_1.jsonl").read_text().splitlines():
        name, released = json.loads(line)
        assert [it for it in current[name] if it in released] == released, name


def test_every_name_that_a_pickle_may_hold_still_means_something():
    importlib.import_module("tilewise.frontends.python.forms.protocols")
    known = {"composition": _COMPOSITIONS, "step": _STEPS, "op": OPS, "axis-op": AXIS_OPS}
    stored = [line.split() for line in (HERE / "stored_names.txt").read_text().splitlines()]
    assert [name for kind, name in stored if name not in known[kind]] == []
