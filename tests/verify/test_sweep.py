"""The sweep's shortcuts must hide nothing that the judge would find."""

import numpy as np
import pytest

from tests.numbers import assert_same_bits
from tilewise.ir.dtypes import FLOAT32, INT32
from tilewise.ops.registry import OPS
from tilewise.verify import measure, sweep
from tilewise.verify.cases import RUNNERS, Case
from tilewise.verify.close_calls import REFERENCE_ERROR
from tilewise.verify.screen import block_reference, parity, plain_answers


def block_of(value):
    return int(np.float32(abs(value)).view(np.uint32)) // sweep.BLOCK * sweep.BLOCK


def with_runner(monkeypatch, name, run, precisions=("fast", "high", "exact"), dtype=FLOAT32):
    monkeypatch.setitem(RUNNERS, "test", run)
    return Case(name, dtype, precisions, "test")


@pytest.mark.parametrize(
    ("name", "value"),
    [("sin", 1e20), ("cos", 2**-12), ("exp", 88.6), ("log", 1), ("silu", 0), ("sqrt", 3)],
)
def test_a_sweep_finds_the_same_worst_error_as_judging_every_input(name, value):
    case, start = Case(name, FLOAT32), block_of(value)
    x = np.arange(start, start + sweep.BLOCK, dtype=np.uint32).view(np.float32)
    judged = measure.check_inputs(case, [np.concatenate([x, -x])])
    for precision, tally in sweep.sweep_blocks(case, np.array([start])).items():
        assert tally[:3] == pytest.approx(judged[precision][:3])


@pytest.mark.parametrize(
    ("name", "x", "spoil"),
    [
        ("sin", 0.7001, lambda y: y * (1 + 2**-20)),
        ("sin", -0.7001, lambda y: y * (1 + 2**-20)),  # Mirrored
        ("cos", -0.7001, lambda y: np.nan),
        ("sin", -1.001e-20, lambda y: y * (1 + 2**-20)),  # x itself
        ("gelu", 1.001e-20, lambda y: y * (1 + 2**-20)),  # x / 2
        ("tanh", 1.001e20, lambda y: 1 - 2**-21),  # A constant
        ("exp", 1.001e20, lambda y: np.finfo(np.float32).max),
        ("exp", -1.001e20, lambda y: -y),
        ("exp", -100.01, lambda y: y + 5 * 2**-149),
        ("log", -3.001, lambda y: 0),
        ("sin", -0.0, lambda y: 0),
        ("floor", 5.001, lambda y: 6),
        ("ceil", -0.3001, lambda y: 0),
        ("sqrt", 3.001, lambda y: np.nextafter(y, 0)),
        ("isinf", 3.001, lambda y: True),
    ],
)
def test_one_wrong_result_is_found(monkeypatch, name, x, spoil):
    target = np.float32(x)

    def run(kernel, inputs, out):
        kernel(*inputs, out=out)
        hit = inputs[0].view(np.uint32) == target.view(np.uint32)
        out[hit] = spoil(out[hit])

    case = with_runner(monkeypatch, name, run)
    for tally in sweep.sweep_blocks(case, np.array([block_of(x)])).values():
        assert (tally.failures, tally.worst_input) == (1, (float(target),))


@pytest.mark.parametrize(("name", "dtype"), [("tanh", FLOAT32), ("bitwise_invert", INT32)])
def test_the_parts_hold_every_input_once(monkeypatch, name, dtype):
    starts = []
    with monkeypatch.context() as patch:
        patch.setattr(sweep, "sweep_blocks", lambda _, blocks: starts.extend(blocks))
        for part in range(sweep.PARTS):
            sweep.sweep_part(Case(name, dtype), part)
    assert starts == list(range(0, 2**31, sweep.BLOCK))

    seen = []

    def run(kernel, inputs, out):
        seen.append(inputs[0].view(np.uint32).copy())
        kernel(*inputs, out=out)

    case = with_runner(monkeypatch, name, run, ("high",), dtype)
    chosen = np.array(starts[::5000] + starts[-1:])
    tally = sweep.sweep_blocks(case, chosen)["high"]
    expected = np.concatenate([chosen, chosen + 2**31])[:, None] + np.arange(sweep.BLOCK)
    assert np.array_equal(np.sort(np.concatenate(seen)), expected.ravel())
    assert (tally.inputs, tally.failures) == (expected.size, 0)


@pytest.mark.parametrize(
    ("name", "sign"), [("sin", -1), ("atanh", -1), ("cosh", 1), ("exp", 0), ("log", 0), ("gelu", 0)]
)
def test_symmetry_is_found_only_where_it_holds(name, sign):
    assert parity(Case(name, FLOAT32)) == sign


@pytest.mark.parametrize(
    "name", sorted(it.name for it in OPS.values() if it.precise and it.arity == 1)
)
@np.errstate(all="ignore")
def test_a_plain_answer_holds_up_to_the_edge_of_its_range(name):
    case = Case(name, FLOAT32)
    for sign in (0, 2**31):
        starts = np.arange(block_of(2**-32), block_of(2**32), sweep.BLOCK) + sign
        answers = plain_answers(case, starts, sweep.BLOCK)
        labels = np.array([repr(answer) for answer in answers])
        changes = np.flatnonzero(labels[1:] != labels[:-1])
        edges = [it for it in sorted({0, *changes, *(changes + 1)}) if answers[it]]
        for block in edges[:: max(1, len(edges) // 4)]:
            x = (starts[block] + np.arange(sweep.BLOCK)).astype(np.uint32).view(np.float32)
            value, is_slope = answers[block]
            guess = x * value if is_slope else np.full_like(x, value)
            assert_same_bits(guess, case.reference([x]).astype(np.float32), [x])


@pytest.mark.parametrize(
    ("name", "value"),
    [("log", 1), ("sin", np.pi), ("sin", 3e3), ("sin", 1e9), ("tan", np.pi / 2), ("erfc", 9)],
)
@np.errstate(all="ignore")
def test_the_interpolated_reference_is_the_reference(name, value):
    case, start = Case(name, FLOAT32), block_of(value)
    x = np.arange(start, start + sweep.BLOCK, dtype=np.uint32).view(np.float32)
    found, expected = block_reference(case, x), case.reference([x])
    np.testing.assert_allclose(found, expected, rtol=REFERENCE_ERROR / 2)


def test_worker_processes_give_the_same_results():
    case = Case("sqrt", FLOAT32)
    with measure.worker_pool(2) as pool:
        assert measure.measure(case, pool=pool) == measure.measure(case)
