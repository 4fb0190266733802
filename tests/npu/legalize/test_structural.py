"""Structural rewrites of seeded random nodes, against onnxruntime on the original."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

from tests.frontends.onnx.graphs import parse
from tests.helpers import make_model, node
from tests.ort_judge import ops
from tilewise.frontends.onnx.loader import annotate, load_model
from tilewise.npu.legalize.structural.restructuring import rewrite_structure
from tilewise.onnx import check, legalize
from tilewise.targets.deployment import deploy

SEEDS = range(12)


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(original, rewritten, feeds, tolerance=2e-5):
    for wanted, got in zip(run(original, feeds), run(rewritten, feeds), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        scale = max(1, np.abs(wanted).max())
        np.testing.assert_allclose(got, wanted, atol=tolerance * scale, rtol=0)


def assert_mended(model, feeds, target, tolerance=2e-5, **settings):
    """The model has a problem, and rewritten it has none and gives the same results."""
    assert not check(model, target=target, **settings).ok
    loaded = annotate(load_model(model))
    assert rewrite_structure(loaded, deploy(target, **settings))
    rewritten = ir.to_proto(loaded)
    assert check(rewritten, target=target, **settings).problems == []
    assert_same(model, rewritten, feeds, tolerance)
    return rewritten


def single(op, feeds, constants, inputs=None, outputs="y", *, opset=17, dynamic=(), **attributes):
    """One node. `dynamic` has the axes of the first input that have no fixed size."""
    shapes = {name: (array.dtype, list(array.shape)) for name, array in feeds.items()}
    for axis in dynamic:
        shapes[next(iter(feeds))][1][axis] = f"size{axis}"
    only = node(op, inputs or [*feeds, *constants], outputs, **attributes)
    results = dict.fromkeys(filter(None, only.output))
    return make_model([only], shapes, results, constants, opset=opset)


def normal(random, *shape):
    return random.normal(0, 0.7, shape).astype(np.float32)


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def recurrent_layer(op, random, **attributes):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[op]
    steps, batch, width, hidden = random.integers(1, 5, 4).tolist()
    direction = pick(random, "forward", "reverse", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    feeds = {"x": normal(random, steps, batch, width)}
    constants = {"W": normal(random, ways, gates * hidden, width)}
    constants["R"] = normal(random, ways, gates * hidden, hidden)
    optional = {
        "B": normal(random, ways, 2 * gates * hidden),
        "lengths": random.integers(0, steps + 1, batch).astype(np.int32),
        "h": normal(random, ways, batch, hidden),
    }
    if op == "LSTM":
        optional |= {
            "c": normal(random, ways, batch, hidden),
            "P": normal(random, ways, 3 * hidden),
        }
        attributes["input_forget"] = pick(random, 0, 0, 1)
    elif op == "GRU":
        attributes["linear_before_reset"] = pick(random, 0, 1)
    for name, array in optional.items():
        pick(random, {}, constants, constants if name in "BP" else feeds)[name] = array
    if random.random() < 0.3:
        attributes["clip"] = 0.6
    if random.random() < 0.4:
        choices = ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "ScaledTanh", "Affine")
        attributes["activations"] = [pick(random, *choices) for _ in range(ways * functions)]
        attributes["activation_alpha"] = random.uniform(0.1, 0.9, 6).tolist()
        attributes["activation_beta"] = random.uniform(0.1, 0.9, 6).tolist()
    inputs = ["x", "W", "R", *(name * (name in {**feeds, **constants}) for name in optional)]
    outputs = pick(random, ["y"], ["", "last"], ["y", "last", "cell"][: 2 + (op == "LSTM")])
    layout = {"opset": pick(random, 11, 14, 17), "dynamic": pick(random, [], [], [1])}
    attributes |= {"direction": direction, "hidden_size": hidden}
    return single(op, feeds, constants, inputs, outputs, **layout, **attributes), feeds


@pytest.mark.parametrize("op", ["GRU", "LSTM", "RNN"])
def test_recurrent_layers_are_unrolled(op):
    for seed in SEEDS:
        model, feeds = recurrent_layer(op, np.random.default_rng(seed))
        assert op not in ops(assert_mended(model, feeds, "ax650", avoid=[op]))


@pytest.mark.parametrize("target", ["ax650", "rk3588"])
def test_a_layer_with_its_batch_first_is_calibrated_and_mended(target):
    random = np.random.default_rng(0)
    feeds = {"x": normal(random, 2, 3, 4), "h": normal(random, 2, 1, 5)}
    weights = {"W": normal(random, 1, 15, 4), "R": normal(random, 1, 15, 5)}
    inputs = ["x", "W", "R", "", "", "h"]
    model = single("GRU", feeds, weights, inputs, "y last", layout=1, hidden_size=5)
    report = legalize(model, target=target, calibration=[feeds])
    assert report.problems == []
    assert ("GRU" in ops(report.model)) == (target == "rk3588")
    wanted = ReferenceEvaluator(model).run(None, feeds)
    for got, true in zip(run(report.model, feeds), wanted, strict=True):
        np.testing.assert_allclose(got, true, atol=1e-5)


def test_a_long_sequence_stays_and_check_promises_no_rewrite_for_it():
    random = np.random.default_rng(0)
    weights = {"W": normal(random, 1, 6, 2), "R": normal(random, 1, 6, 2)}
    for steps, is_rewritten in ((64, True), (65, False)):
        model = single("GRU", {"x": normal(random, steps, 1, 2)}, weights, hidden_size=2)
        (problem,) = check(model, target="ax650").problems
        assert ("tilewise legalize" in problem.fix) == is_rewritten


def test_check_promises_a_rewrite_without_reading_the_weights(tmp_path):
    random = np.random.default_rng(0)
    weights = {"W": normal(random, 1, 96, 32), "R": normal(random, 1, 96, 32)}
    model = single("GRU", {"x": normal(random, 1, 1, 32)}, weights, hidden_size=32)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    (problem,) = check(tmp_path / "m.onnx", target="ax650").problems
    assert "tilewise legalize" in problem.fix


@pytest.mark.parametrize("avoid", [[], ["Gather"], ["Gather", "Slice"]], ids=str)
def test_gathers_by_constant_indices(avoid):
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        x = normal(random, *random.integers(2, 6, random.integers(1, 4)))
        axis = int(random.integers(-x.ndim, x.ndim))
        shape = random.integers(1, 4, pick(random, 0, 1, 2) if avoid else 2)
        indices = random.integers(-x.shape[axis], x.shape[axis], shape)
        dynamic = pick(random, [], [0]) if axis % x.ndim or len(avoid) < 2 else []
        model = single("Gather", {"x": x}, {"at": indices}, axis=axis, dynamic=dynamic)
        assert_mended(model, {"x": x}, "ax650", 0, avoid=avoid)


@pytest.mark.parametrize("op", ["GatherND", "GatherElements"])
def test_the_other_gathers(op):
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        x, batch = normal(random, 3, 4, 3), pick(random, 0, 1)
        if op == "GatherND":
            shape, attributes = (3, 2, pick(random, 1, 2)), {"batch_dims": batch}
        else:
            shape, attributes = (2, 3, 2), {"axis": pick(random, -1, 0, 1)}
        model = single(op, {"x": x}, {"at": random.integers(-3, 3, shape)}, **attributes)
        assert_mended(model, {"x": x}, "ax620e", 0)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_pads(mode):
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        x, pads = normal(random, 1, 14, 15), random.integers(1, 13, 4)
        pads[0] = pick(random, pads[0], 0, 0 if mode == "wrap" else -1)
        if mode == "wrap" or seed % 2:
            constants = {"pads": pads, "axes": np.array([-1, 1])}
            settings = {"inputs": ["x", "pads", "", "axes"], "opset": 19}
        else:
            constants, settings = {"pads": np.insert(pads, [0, 2], 0)}, {"opset": 11}
        dynamic = pick(random, [], [1])
        model = single("Pad", {"x": x}, constants, mode=mode, dynamic=dynamic, **settings)
        assert_mended(model, {"x": x}, "ax650", 0)


def test_stft():
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        frame, step, parts = pick(random, 8, 12, 15), pick(random, 3, 4, 20), pick(random, 1, 1, 2)
        x = normal(random, pick(random, 1, 2), frame + pick(random, 0, 1, 25), parts)
        window = pick(random, "window", "") if parts == 1 else ""
        constants = {"step": step, "window": normal(random, frame), "frame": frame}
        settings = {"onesided": int(parts == 1 and seed % 2), "dynamic": pick(random, [], [0], [1])}
        model = single("STFT", {"x": x}, constants, ["x", "step", window, "frame"], **settings)
        assert ops(assert_mended(model, {"x": x}, "ax650", 1e-4)).count("Conv") == 1


def test_dft():
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        inverse, onesided = pick(random, 0, 1), pick(random, 0, 1)
        parts = 1 + inverse if onesided else pick(random, 1, 2)
        x = normal(random, pick(random, 1, 2), 6, pick(random, 2, 5), parts)
        axis, length = pick(random, 1, 2, -2), pick(random, "", "length")
        whole = 2 * x.shape[axis] - 2
        lengths = (whole, whole + 1) if inverse and onesided else (4, 7, 8)
        constants = {
            "length": np.array(pick(random, *lengths)),
            "axis": np.array(axis),
        }
        settings = pick(
            random,
            {"inputs": ["x", length], "axis": axis},
            {"inputs": ["x", length, "axis"], "opset": 20},
        )
        settings |= {"inverse": inverse, "onesided": onesided, "dynamic": pick(random, [], [0])}
        assert_mended(single("DFT", {"x": x}, constants, **settings), {"x": x}, "ax650", 1e-4)


def test_conv_transposes():
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        rank, group = pick(random, 1, 2), pick(random, 1, 2)
        x = normal(random, 1, 4, *random.integers(3, 6, rank))
        weights = {"w": normal(random, 4, 3, *random.integers(2, 4, rank))}
        weights["b"] = normal(random, 3 * group)
        strides, dilations = random.integers(1, 3, rank), random.integers(2, 4, rank)
        whole = (np.array(x.shape[2:]) - 1) * strides
        whole += (np.array(weights["w"].shape[2:]) - 1) * dilations + 1
        extra = {"output_padding": (strides - 1).tolist()}
        attributes = pick(
            random,
            {"pads": random.integers(0, 2, 2 * rank).tolist(), **extra},
            {"auto_pad": pick(random, "SAME_UPPER", "SAME_LOWER", "VALID")},
            {"output_shape": (whole - random.integers(0, 3, rank)).tolist()},
        )
        attributes |= {"strides": strides.tolist(), "dilations": dilations.tolist(), "group": group}
        assert_mended(single("ConvTranspose", {"x": x}, weights, **attributes), {"x": x}, "ax650")


@pytest.mark.parametrize("op", ["Conv", "MaxPool", "AveragePool"])
def test_auto_pad_and_averages_that_leave_out_their_padding(op):
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        x, kernel = normal(random, 1, 2, *random.integers(5, 9, 2)), random.integers(3, 5, 2)
        attributes = {"auto_pad": pick(random, "SAME_UPPER", "SAME_LOWER")}
        if op == "AveragePool" and seed % 2:
            attributes = {
                "pads": random.integers(1, 3, 4).tolist(),
                "ceil_mode": pick(random, 0, 1),
            }
        attributes |= {
            "kernel_shape": kernel.tolist(),
            "strides": random.integers(1, 3, 2).tolist(),
        }
        weights = {"w": normal(random, 3, 2, *kernel)} if op == "Conv" else {}
        target = "rk3588" if "pads" in attributes else "ax650"
        assert_mended(single(op, {"x": x}, weights, **attributes), {"x": x}, target)


@pytest.mark.parametrize("op", ["ReduceL2", "ReduceL1", "ReduceSumSquare"])
def test_norms(op):
    for seed in SEEDS[:4]:
        random = np.random.default_rng(seed)
        x, axes = normal(random, 2, 3, 4), pick(random, [-1], [0, 2], [1])
        settings = {"opset": 18} if seed % 2 else {"axes": axes}
        constants = {"axes": np.array(axes)} if seed % 2 else {}
        model = single(op, {"x": x}, constants, keepdims=pick(random, 0, 1), **settings)
        assert_mended(model, {"x": x}, pick(random, "ax615", "ax650"), avoid=[op])


_ON_SIX_AXES = {
    "elementwise": "s = Sigmoid(wide) p = Mul(s, scale) out = Add(p, wide)",
    "transpose": "out = Transpose<perm = [ORDER]>(wide)",
    "softmax": "out = Softmax<axis = AXIS>(wide)",
    "reduce": "out = ReduceMean<axes = [AXIS, 3], keepdims = 0>(wide)",
    "split": "a, b = Split<axis = 1>(wide) out = Concat<axis = AXIS>(b, a)",
    "slice": "out = Slice(wide, ones, ends, axes)",
    "pad": "out = Pad(wide, pads)",
    "gather": "out = Gather<axis = AXIS>(wide, ones)",
    "matmul": "t = Transpose<perm = [0, 1, 2, 3, 5, 4]>(wide) out = MatMul(wide, t)",
    "expand": "m = ReduceMax<axes = [AXIS, 3]>(wide) out = Expand(m, sizes)",
    "tile": "out = Tile(wide, sizes)",
}


@pytest.mark.parametrize("case", _ON_SIX_AXES)
def test_tensors_of_six_axes_vanish(case):
    for seed in SEEDS[::6]:
        random = np.random.default_rng(seed)
        order, axis = ", ".join(map(str, random.permutation(6))), pick(random, -1, 0, 1, 2, 4)
        body = _ON_SIX_AXES[case].replace("ORDER", order).replace("AXIS", str(axis))
        model = parse(
            f"wide = Reshape(x, sizes) {body} y = Reshape(out, row)",
            inputs="float[1, 12, 6, 6] x",
            outputs="float[1, n] y",
            constants="int64[6] sizes = {3, 4, 2, 3, 3, 2}, int64[2] row = {1, -1},"
            "float[4, 1, 3, 1, 1] scale = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12},"
            "int64[2] ones = {1, 1}, int64[2] ends = {3, 9}, int64[2] axes = {1, -2},"
            "int64[12] pads = {0, 1, 0, 0, 2, 0, 1, 0, 0, 0, 1, 0}",
        )
        assert_mended(model, {"x": normal(random, 1, 12, 6, 6)}, "qnn-htp")


_MASKS = {
    "extended": "u = Unsqueeze(mask, axis) r = Sub(one, u) k = Mul(r, r) f = Cast<to = 1>(k)"
    "y = Mul(x, f)",
    "filled": "r = Sub(one, mask) e = Equal(r, zero) u = Unsqueeze(e, axis) y = Where(u, low, x)",
    "causal": "b = Cast<to = 9>(mask) u = Unsqueeze(b, axis) a = And(u, seen) n = Not(a)"
    "f = Where(n, low, none) y = Add(x, f)",
    "positions": "c = CumSum(mask, one) g = GreaterOrEqual(c, two) l = Less(mask, one) o = Or(g, l)"
    "u = Unsqueeze(o, axis) f = Cast<to = 1>(u) y = Mul(x, f)",
}


@pytest.mark.parametrize("case", _MASKS)
def test_masks_are_computed_in_floats_after_one_cast(case):
    model = parse(
        _MASKS[case],
        inputs="float[1, 2, 4] x, int64[1, 4] mask",
        outputs="float[1, 2, 4] y",
        constants="int64[1] axis = {1}, int64 zero = {0}, int64 one = {1}, int64 two = {2},"
        "float low = {-9}, float none = {0}, bool[2, 4] seen = {1, 0, 0, 0, 1, 1, 1, 0}",
    )
    random = np.random.default_rng(0)
    samples = [
        {"x": normal(random, 1, 2, 4), "mask": random.integers(0, 2, (1, 4))} for _ in "abcd"
    ]
    report = legalize(model, target="rk3588", calibration=samples)
    assert len(check(model, target="rk3588").problems) > 1
    assert [problem.op for problem in report.problems] == ["Cast"]
    for sample in [*samples, {**samples[0], "mask": np.array([[3, 0, -2, 1]])}]:
        assert_same(model, report.model, sample, 0)


def test_tokens_are_not_taken_for_a_mask():
    model = parse(
        "s = Sub(ids, one) p = Mul(s, s) y = Cast<to = 1>(p)",
        inputs="int64[1, 2] ids",
        outputs="float[1, 2] y",
        constants="int64 one = {1}",
    )
    assert legalize(model, target="rk3588", calibration=[{"ids": [[1, 900]]}]).rewrites == []


def test_legalize_lists_the_rewrites_folds_what_they_need_and_leaves_kept_nodes():
    model = parse(
        """sizes = Shape(x) pads = Mul(sizes, none) both = Concat<axis = 0>(pads, ends)
        padded = Pad<mode = "reflect">(x, both)
        [pool] y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(padded)""",
        outputs="float[1, 4, h, w] y",
        constants="int64 none = {0}, int64[4] ends = {0, 0, 2, 1}",
    )
    feeds = {"x": normal(np.random.default_rng(0), 1, 4, 3, 3)}
    report = legalize(model, target="ax650", calibration=[feeds], exact_only=True)
    assert report.ok
    assert [(each.ops, each.exact) for each in report.rewrites] == [
        (["Pad"], True),
        (["AveragePool"], True),
    ]
    assert_same(model, report.model, feeds)
    onnx.checker.check_model(report.model, full_check=True)
    kept = legalize(model, target="ax650", calibration=[feeds], keep=["pool"])
    assert [problem.node for problem in kept.problems] == ["pool"]
