"""Where `deploy` cuts a model, and when the result is ok."""

import itertools

import numpy as np
import onnx
import pytest

import tilewise as tw
from tests import ort_judge
from tests.npu.deploy.cases import (
    deployed,
    devices,
    model_of,
    ops_of,
    run_onnx,
    run_stages,
    samples_for,
    text_model,
)
from tilewise.frontends.onnx.loader import annotate, load_model
from tilewise.npu.deploy.dataflow import Dataflow
from tilewise.npu.deploy.partition import Partitioner
from tilewise.npu.deploy.work import Work
from tilewise.npu.simulation.shapes import largest_shapes
from tilewise.onnx import deploy

TWO_LAYERS = "a = MatMul(x, w1) b = Relu(a) y = MatMul(b, w2)"


def test_a_model_that_the_npu_runs_is_one_stage_with_the_samples_shape(tmp_path):
    model = model_of(
        "s = Shape(x) a = MatMul(x, w1) y = Reshape(a, s)",
        inputs="float[1, n, 16] x",
        outputs="float[1, n, 16] y",
    )
    report = deployed(model, tmp_path)
    assert report.ok and devices(report) == "npu" and report.npu_share == 1
    assert ops_of(tmp_path, report.stages[0]) == ["MatMul"]
    assert any("[1, 8, 16]" in note or "(1, 8, 16)" in note for note in report.notes)
    several = [{"x": np.ones((1, length, 16))} for length in (3, 4)]
    with pytest.raises(tw.TilewiseError, match="Pad or cut them"):
        deploy(model, target="rk3588", calibration=several, directory=tmp_path)


@pytest.mark.parametrize("target", ["rk3588", "qnn-htp", "ax650"])
def test_lookups_and_masks_go_in_front(target, tmp_path):
    report = deployed(text_model(), tmp_path, target)
    assert report.ok and devices(report) == "cpu npu"
    assert report.stages[0]["outputs"] == report.stages[1]["inputs"] == ["words", "gate"]


def detector(tail, outputs):
    return model_of(
        """a = MatMul(x, w1) raw = MatMul(a, w2) sides, logits = Split<axis = 2>(raw, parts)
        unit = Sigmoid(sides) boxes = Mul(unit, pixels) scores = Sigmoid(logits)
        joined = Concat<axis = 2>(boxes, scores)"""
        + tail,
        outputs=outputs,
        constants="int64[2] parts = {4, 12}, float pixels = {640}, int64[1] most = {3},"
        "float[1] half = {0.5}, int64 last = {2}",
    )


@pytest.mark.parametrize("target", ["rv1106", "ax650"])
def test_decoding_and_suppression_go_behind_and_are_judged_by_what_they_select_from(
    target, tmp_path
):
    tail = """
        corners, chances = Split<axis = 2>(joined, parts)
        rows = Transpose<perm = [0, 2, 1]>(chances)
        triples = NonMaxSuppression(corners, rows, most, half, half)
        kept = Gather<axis = 1>(triples, last) found = Gather<axis = 1>(corners, kept)"""
    report = deployed(detector(tail, "float[1, n, 4] found"), tmp_path, target, atol=1e-2)
    assert report.ok and devices(report) == "npu cpu"
    assert report.stages[0]["outputs"] == ["raw"]
    assert {(metric["part"], metric["kind"]) for metric in report.metrics} == {
        ("corners", "snr"),
        ("rows", "threshold"),
    }


def test_a_join_that_ruins_the_scores_leaves_the_npu(tmp_path):
    model = detector("", "float[1, 8, 16] joined")
    report = deployed(model, tmp_path, quantize="int8", atol=1e-2)
    assert report.ok and devices(report) == "npu cpu"
    assert "Concat" in ops_of(tmp_path, report.stages[1])


_BETWEEN = {
    "averaged": "mean = ReduceMean<axes = [1]>(picked) fixed = Add(a, mean)",
    "padded": """count = Shape<start = 1, end = 2>(picked) lack = Sub(eight, count)
        pads = Concat<axis = 0>(none, lack, one_zero) fixed = Pad(picked, pads)""",
}


@pytest.mark.parametrize("case", _BETWEEN)
def test_shapes_that_depend_on_the_data_lie_between(case, tmp_path):
    model = model_of(
        """a = MatMul(x, w1) first = Gather<axis = 2>(x, zero) row = Squeeze(first)
        is_kept = Greater(row, low) picked = Compress<axis = 1>(a, is_kept)"""
        f" {_BETWEEN[case]} y = MatMul(fixed, w2)",
        constants="int64 zero = {0}, float low = {-0.5}, int64[1] eight = {8},"
        "int64[4] none = {0, 0, 0, 0}, int64[1] one_zero = {0}",
    )
    report = deployed(model, tmp_path)
    assert report.ok and devices(report) == "npu cpu npu"


def test_a_loop_takes_what_its_body_reads_from_outside(tmp_path):
    model = model_of(
        """a = MatMul(x, w1) gain = Sigmoid(a)
        b = Loop(rounds, , a) <body = step (int64 i, bool go, float[1, 8, 16] v) => (bool on, w) {
            on = Identity(go) w = Mul(v, gain) }>
        y = MatMul(b, w2)""",
        constants="int64 rounds = {2}",
    )
    report = deployed(model, tmp_path)
    assert report.ok and devices(report) == "npu cpu npu"


def test_shapes_that_onnx_cannot_infer_are_measured(tmp_path):
    """TorchScript gives STFT a signal of two axes, which onnxruntime takes and ONNX does not."""
    model = model_of(
        """spectra = STFT(x, step, , frame) sizes = Shape<end = 2>(spectra)
        rows = Concat<axis = 0>(sizes, rest) flat = Reshape(spectra, rows) y = MatMul(flat, w1)""",
        inputs="float[1, 42] x",
        outputs="float[1, frames, 16] y",
        constants="int64 step = {4}, int64 frame = {14}, int64[1] rest = {-1}",
    )
    report = deployed(model, tmp_path)
    assert report.ok and devices(report) == "npu"


def test_a_length_that_only_happens_to_be_the_same_in_all_samples_is_not_fixed(tmp_path):
    model = model_of(
        """first = Gather<axis = 2>(x, zero) row = Squeeze(first) is_kept = Greater(row, low)
        picked = Compress<axis = 1>(x, is_kept) y = MatMul(picked, w1)""",
        outputs="float[1, n, 16] y",
        constants="int64 zero = {0}, float low = {-99}",
    )
    report = deployed(model, tmp_path)
    assert not report.ok and report.npu_share == 0


def test_a_node_that_runs_only_in_16_bits_is_widened_and_stays(tmp_path):
    model = model_of(
        "a = MatMul(x, w1) b = Tile(a, twice) y = MatMul(b, w2)",
        outputs="float[1, 16, 16] y",
        constants="int64[3] twice = {1, 2, 1}",
    )
    report = deployed(model, tmp_path)
    assert report.ok and devices(report) == "npu" and report.wide_tensors == {"b": "float16"}


def test_only_the_npu_stages_need_an_opset_that_the_toolchain_reads(tmp_path):
    model = model_of(
        "a = MatMul(x, w1) theta = Slice(a, start, stop, axes) y = AffineGrid(theta, sizes)",
        outputs="float[1, 2, 2, 2] y",
        constants="int64[2] start = {0, 0}, int64[2] stop = {2, 3}, int64[2] axes = {1, 2},"
        "int64[4] sizes = {1, 1, 2, 2}",
        opset=20,
    )
    report = deployed(model, tmp_path)
    assert report.ok and devices(report) == "npu cpu"


def test_a_branch_on_an_input_that_never_varies_gets_the_command_that_fixes_it(tmp_path):
    model = model_of(
        """is_fast = Equal(rate, fast) y = If(is_fast) <
            then_branch = one () => (float[1, 8, 16] a) { a = MatMul(x, w1) },
            else_branch = other () => (float[1, 8, 16] b) { b = MatMul(x, w2) }>""",
        inputs="float[1, 8, 16] x, int64 rate",
        constants="int64 fast = {16000}",
    )
    samples = [{**sample, "rate": np.array(8000)} for sample in samples_for(model)]
    report = deployed(model, tmp_path, samples=samples)
    assert not report.ok and "--fix rate=8000" in report.next_command
    report = deployed(model, tmp_path, samples=samples, fix={"rate": 8000})
    assert report.ok and report.stages[0]["inputs"] == ["x"]


def test_a_small_share_of_the_work_goes_to_the_cpu_to_save_a_stage(tmp_path):
    body = "a = MatMul(x, w1) top, at = TopK<axis = 1>(a, count) y = MatMul(top, w2)"
    for rows, expected in ((1, "npu cpu"), (4, "npu cpu npu")):
        model = model_of(
            body,
            inputs="float[1, 12, 16] x",
            outputs=f"float[1, {rows}, 16] y",
            constants=f"int64[1] count = {{{rows}}}",
        )
        report = deployed(model, tmp_path)
        assert report.ok and devices(report) == expected
        assert report.npu_share == pytest.approx(12 / 13 if rows == 1 else 1)


def test_a_model_whose_work_stays_on_the_cpu_is_written_and_not_ok(tmp_path):
    model = model_of(TWO_LAYERS)
    second = model.graph.node[2].name = "second"
    partly = deployed(model, tmp_path, "ax650", avoid=["Relu", "Max", "Clip"], keep=["Relu:b"])
    assert partly.ok and devices(partly) == "npu cpu npu"
    wholly = deployed(model, tmp_path, avoid=["MatMul"], keep=[second])
    assert not wholly.ok and wholly.npu_share == 0 and "NPU" in wholly.warnings[0]
    nothing = deployed(
        model_of("y = Det(x)", inputs="float[2, 3, 3] x", outputs="float[2] y"), tmp_path
    )
    assert not nothing.ok and devices(nothing) == "cpu"


def test_a_long_recurrence_counts_as_work(tmp_path):
    model = model_of(
        "a = MatMul(x, w1) w = Unsqueeze(w2, zero) y = RNN<hidden_size = 16>(a, w, w)",
        inputs="float[70, 1, 16] x",
        outputs="float[70, 1, 1, 16] y",
        constants="int64[1] zero = {0}",
    )
    report = deployed(model, tmp_path)
    assert not report.ok and report.npu_share == pytest.approx(1 / 3)


def test_a_missed_metric_is_not_ok(tmp_path):
    report = deployed(model_of(TWO_LAYERS), tmp_path, quantize="int8", metric="snr:70")
    assert not report.ok and not report.problems
    assert "tilewise legalize" not in report.next_command + "".join(report.warnings)


def test_a_node_that_no_rewrite_mends_after_all_gets_a_stage(tmp_path):
    body = "a = MatMul(x, w1) b = Mul(a, huge) c = Sin(b) d = Mul(c, tiny) e = Add(a, d)"
    model = model_of(
        f"{body} y = MatMul(e, w2)", constants="float huge = {1e6}, float tiny = {1e-3}"
    )
    report = deployed(model, tmp_path, atol=1e-2)
    assert report.ok and devices(report) == "npu cpu npu"
    assert "Sin" in report.stages[1]["reasons"][0]


@pytest.mark.parametrize("tensors", [["a"], ["b", "c"]], ids=str)
def test_split_at_cuts_between_npu_stages(tensors, tmp_path):
    model = model_of("a = MatMul(x, w1) b = Relu(a) c = MatMul(b, w2) y = MatMul(c, w3)")
    report = deployed(model, tmp_path, split_at=["x", *tensors, "y"])
    assert report.ok and set(devices(report).split()) == {"npu"}
    assert [stage["outputs"] for stage in report.stages] == [[name] for name in (*tensors, "y")]


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ("aa", "not a tensor"),
        ("Relu:b", "gives 'b'"),
        ("w1", "constant"),
    ],
)
def test_a_bad_cut_is_refused_and_nothing_is_written(tensor, message, tmp_path):
    with pytest.raises(tw.TilewiseError, match=message):
        deployed(model_of(TWO_LAYERS), tmp_path / "out", split_at=[tensor])
    assert list(tmp_path.iterdir()) == []


def test_outputs_may_be_inputs_or_constants_and_inputs_may_be_unread(tmp_path):
    model = model_of(
        "y = MatMul(x, w1) told = Identity(rate) copy = Identity(y)",
        inputs="float[1, 8, 16] x, float[2] unread",
        outputs="float[1, 8, 16] y, float[1] told, float[1, 8, 16] x, float[1, 8, 16] copy",
        constants="float[1] rate = {3}",
    )
    assert deployed(model, tmp_path).ok


def test_a_quantized_model_keeps_the_scale_on_both_sides_of_a_cut(tmp_path):
    model = model_of("a = MatMul(x, w1) b = Hardmax(a) c = Add(a, b) y = MatMul(c, w2)")
    quantized = ort_judge.quantized(model, samples_for(model), "int8")
    report = deployed(quantized, tmp_path, atol=0.1)
    assert devices(report) == "npu cpu npu"
    for stage in report.stages[::2]:
        graph = onnx.load(tmp_path / stage["file"]).graph
        readers = {node.op_type for node in graph.node if set(node.input) & set(stage["inputs"])}
        givers = {node.op_type for node in graph.node if set(node.output) & set(stage["outputs"])}
        assert (readers, givers) == ({"QuantizeLinear"}, {"DequantizeLinear"})


def test_a_stream_carries_its_state_through_the_stages(tmp_path):
    model = model_of(
        "e = Gather(table, token) a = MatMul(h, w1) s = Add(a, e) next = Tanh(s)"
        "y = MatMul(next, w2)",
        inputs="int64[1] token, float[1, 16] h",
        outputs="float[1, 16] y, float[1, 16] next",
    )
    tokens = [{"token": sample["token"]} for sample in samples_for(model, 12)]
    report = deploy(
        model, target="ax650", calibration=tokens, directory=tmp_path, state={"next": "h"}
    )
    assert report.ok and devices(report) == "cpu npu"
    ours = theirs = np.zeros((1, 16), np.float32)
    for sample in tokens[:3]:
        ours = run_stages(tmp_path, {**sample, "h": ours})["next"]
        theirs = run_onnx(model.SerializeToString(), {**sample, "h": theirs})["next"]
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def random_graph(random):
    """Products, sums, and means that make a tensor 8 times smaller. Some nodes need the CPU."""
    names, lines = ["x"], []
    for index in range(6):
        first, second = (names[max(-len(names), -random.integers(1, 4))] for _ in "ab")
        forms = (
            f"MatMul({first}, w1)",
            f"Add({first}, {second})",
            f"ReduceMean<axes = [1]>({first})",
        )
        lines.append(f"t{index} = {forms[random.integers(3) * bool(index)]}")
        names.append(f"t{index}")
    return annotate(load_model(model_of(" ".join(lines), outputs="t5")))


def test_no_partition_has_fewer_stages_or_as_many_with_less_data_across():
    for seed in range(12):
        random = np.random.default_rng(seed)
        model = random_graph(random)
        flow = Dataflow(model)
        work = Work(flow, largest_shapes(model, {}))
        on_cpu = [node for node in flow.nodes if not work.macs[node] and random.random() < 0.4]
        found = Partitioner(flow, work, ()).best(on_cpu, ())

        def crossing(stages, flow=flow, work=work):
            return sum(
                work.elements(value) * (max(stages[reader] for reader in readers) - stages[source])
                for value, readers in flow.readers.items()
                if readers and (source := value.producer())
            )

        def allowed(devices, flow=flow, work=work, on_cpu=on_cpu):
            choices = (
                [
                    stage
                    for stage, device in enumerate(devices)
                    if not (node in on_cpu if device == "npu" else work.macs[node] > 99)
                ]
                for node in flow.nodes
            )
            for chosen in itertools.product(*choices):
                stages = dict(zip(flow.nodes, chosen, strict=True))
                is_ordered = all(stages[a] <= stages[b] for b in stages for a in flow.before(b))
                off = sum(work.macs[node] for node in stages if devices[stages[node]] == "cpu")
                if is_ordered and off <= 0.1 * sum(work.macs.values()):
                    yield stages

        count = len(found.devices)
        for start in ("npu cpu ", "cpu npu "):
            assert count == 1 or not any(allowed((start * count).split()[: count - 1]))
        if found.devices[0] == found.devices[-1] == "npu":
            ours = {node: found.stages[node.name] for node in flow.nodes}
            assert all(found.device(node) == "cpu" for node in on_cpu)
            assert crossing(ours) <= min(map(crossing, allowed(found.devices)), default=np.inf)
