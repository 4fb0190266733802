import sys

import numpy as np
import onnx
import psutil
import pytest

from tests import fake_rknn
from tests.helpers import cli, make_model, node, save_model, unary_model
from tests.ort_judge import ops
from tilewise._errors import UnsupportedError
from tilewise.npu.vendors import compiler
from tilewise.npu.vendors.jobs import VendorJob
from tilewise.onnx import check, legalize
from tilewise.targets.deployment import deploy

X = {"x": np.linspace(0, 1, 8, dtype=np.float32)[None]}


@pytest.fixture
def python(tmp_path, monkeypatch):
    return fake_rknn.install(tmp_path, monkeypatch)


def chain(*steps, shape=(1, 8)):
    """Each step is "Op name"."""
    names = ["x", *(f"t{index}" for index in range(1, len(steps))), "y"]
    nodes = [
        node(step.split()[0], names[index], names[index + 1], name=step.split(maxsplit=1)[1])
        for index, step in enumerate(steps)
    ]
    return make_model(nodes, {"x": list(shape)}, {"y": list(shape)})


def job(*steps, target="rk3588"):
    return VendorJob(chain(*steps), deploy(target), [X], [X])


def test_one_failure_costs_no_other_job(python, tmp_path):
    board = tmp_path / "board.toml"
    board.write_text('format = 1\nname = "qnn-htp"\nlike = "rk3576"')
    jobs = [
        job("Relu a", "Sin cpu sine", "Tanh b"),
        job("Relu crash"),
        job("Relu refuse", target=board),
        job("Tan unlowered"),
    ]
    built, crashed, refused, unlowered = compiler.run_vendor(python, jobs)
    assert built.summary() == {
        "name": "rknn-toolkit2",
        "version": "9.9.1",
        "builds": True,
        "cpu_layers": ["Sin:cpu sine#1"],
    }
    assert (built.cycles, built.bytes, built.partitions) == (3000, 9 * 1024, 2)
    np.testing.assert_allclose(built.outputs[0]["y"], np.tanh(np.sin(X["x"])), rtol=1e-6)
    assert "crashed, with exit status 134. Its last words: I at crash." in crashed.message
    assert refused.message == "rknn-toolkit2 can't build the model: ValueError: not for rk3576."
    assert not unlowered.builds
    assert "No lowering" in unlowered.message


def test_a_crash_is_not_blamed_on_the_job_after_the_one_at_fault(python):
    outcomes = compiler.run_vendor(python, [job("Relu damage"), job("Relu victim")])
    assert [outcome.status for outcome in outcomes] == ["built", "built"]


@pytest.mark.parametrize(("fault", "words"), [("crash", "status 139"), ("hang", "did nothing")])
def test_a_simulator_s_failure_leaves_the_placement(python, monkeypatch, fault, words):
    monkeypatch.setattr(compiler, "_IDLE_SECONDS", 1)
    model = chain("Tanh cpu_surprise", f"Neg simulator_{fault}")
    options = {"target": "rk3588", "calibration": [X]}
    report = legalize(model, vendor=python, **options)
    assert report.vendor["builds"] and report.cost["after"]["cpu_nodes"] == 1
    assert [problem.node for problem in report.problems] == ["cpu_surprise"]
    assert report.quality == legalize(model, **options).quality
    assert any(words in note and "Tilewise's own" in note for note in report.notes)


@pytest.mark.parametrize(
    ("step", "node"), [("Transpose cpu_own", "cpu_own"), ("Relu turned", "turned_tp")]
)
def test_a_transpose_on_the_cpu_is_a_problem_where_the_board_refuses_it(python, step, node):
    model = chain(step, shape=(8, 8))
    (problem,) = check(model, target="rv1106", vendor=python).problems
    assert (problem.node, problem.op) == (node, "Transpose")
    assert "the board won't load" in problem.reason and problem.fix
    report = check(model, target="rk3588", vendor=python)
    assert report.ok and any("moves data on the CPU" in note for note in report.notes)


def test_the_advice_on_a_node_that_only_the_compiler_faults_works(python, tmp_path):
    model = save_model(chain("Tanh cpu_surprise"), tmp_path / "m.onnx")
    (problem,) = check(model, target="rk3588", vendor=python).problems
    assert problem.fix.startswith("Rewrite it: ")  # The target file can't say which type helps.
    np.save(data := tmp_path / "x.npy", X["x"])
    words = {"DATA": data, "OUT.onnx": tmp_path / "out.onnx"}
    command = [words.get(word, word) for word in problem.fix.partition("tilewise ")[2].split()]
    assert cli(*command).status == 0
    assert "Tanh" not in ops(onnx.load(words["OUT.onnx"]))


def test_dynamic_shapes_take_the_first_samples(python):
    short = {"x": X["x"][:, :3]}
    model = chain("Neg a", shape=(1, "N"))
    (outcome,) = compiler.run_vendor(
        python, [VendorJob(model, deploy("rk3588"), [X, short], [short, X])]
    )
    assert outcome.outputs[0] is None
    np.testing.assert_array_equal(outcome.outputs[1]["y"], -X["x"])
    assert model.graph.input[0].type.tensor_type.shape.dim[1].dim_param == "N"


def test_a_hang_is_ended(python, monkeypatch):
    monkeypatch.setattr(compiler, "_IDLE_SECONDS", 1)
    before = psutil.Process().children()
    (outcome,) = compiler.run_vendor(python, [job("Relu hang")])
    assert outcome.status == "hung"
    assert "did nothing for 1 s" in outcome.message
    assert set(psutil.Process().children()) <= set(before)


def test_the_compiler_overrules_the_target_file(python):
    model = chain("Sin native", "Cos cpu_cosine", "Tanh cpu_surprise", "Exp avoided")
    report = check(model, target="rk3588", avoid=["Exp"], vendor=python)
    assert [(problem.node, problem.status) for problem in report.problems] == [
        ("avoided", "unsupported"),
        ("cpu_cosine", "cpu"),
        ("cpu_surprise", "cpu"),
    ]
    assert "Rewrite it" in report.problems[2].fix
    assert any("4,000 NPU cycles" in note for note in report.notes)
    assert report.to_json()["vendor"]["builds"]
    assert "vendor" not in check(model, target="rk3588").to_json()


def test_a_failed_build_is_the_first_problem(python, tmp_path):
    model = save_model(chain("Sin a", "Relu refuse"), tmp_path / "m.onnx")
    result = cli("check", model, "--target", "rk3588s", "--vendor", python)
    assert result.status == 1
    assert result.stdout.startswith("(model) (build): rknn-toolkit2 can't build the model: ")


def test_legalize_reports_the_compilers_costs_and_accuracy(python):
    model = chain("Softsign soft", "Tanh cpu_surprise")
    report = legalize(model, target="rk3588", quantize="float16", calibration=[X], vendor=python)
    assert report.vendor["builds"] and not report.ok
    assert [problem.node for problem in report.problems] == ["cpu_surprise"]
    assert report.cost["before"]["cycles"] == 2000
    assert report.cost["after"]["cycles"] == 1000 * len(report.model.graph.node)
    assert report.quality["y"]["original_db"] > 100  # The stand-in rounds nothing.


def test_the_model_is_written_though_the_compiler_crashes(python, tmp_path):
    model, output = save_model(chain("Neg crash"), tmp_path / "m.onnx"), tmp_path / "out.onnx"
    np.save(data := tmp_path / "x.npy", X["x"])
    flags = ("--target", "rk3588", "--calibration", data, "--vendor", python)
    result = cli("legalize", model, *flags, "-o", output)
    assert result.status == 1 and "rknn-toolkit2 crashed" in result.stdout and output.exists()


@pytest.mark.parametrize(
    ("vendor", "target", "cause"),
    [
        ("no/such/python", "rk3588", "there is no such program"),
        (sys.executable, "rk3588", "No module named 'rknn'"),
        (sys.executable, "ax650", "ax650 is built by Pulsar2"),
    ],
    ids=["no program", "no package", "no simulator"],
)
def test_a_missing_compiler(tmp_path, vendor, target, cause):
    model = save_model(unary_model("Relu"), tmp_path / "m.onnx")
    result = cli("check", model, "--target", target, "--vendor", vendor, "--json")
    assert result.status == 2
    assert cause in result.json["error"]


def test_what_the_compiler_needs_is_asked_for_first(tmp_path):
    with pytest.raises(ValueError, match="--input-shape x="):
        check(unary_model("Relu", ("N", 4)), target="rk3588", vendor=sys.executable)
    chip = tmp_path / "chip.toml"
    chip.write_text('format = 1\ntoolchain.name = "rknn-toolkit2"')
    with pytest.raises(UnsupportedError, match="platform = "):
        check(unary_model("Relu"), target=chip, vendor=sys.executable)
    chip.write_text('format = 1\nlike = "qnn-htp"\ntoolchain.platform = "QCS6490"')
    with pytest.raises(UnsupportedError, match="number of the chip's soc_model"):
        check(unary_model("Relu"), target=chip, vendor=sys.executable)
