"""Every op that the back end fuses, against eager: its scalars, its strides and its kinks.

Each op is in each test that can tell anything about it. With TILEWISE_TEST_EVERYTHING set, it is
there in every dtype and layout, and otherwise in those that its name draws.
"""

import itertools
import math
import random

import pytest

torch = pytest.importorskip("torch")

from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

from tests.aten_calls import call_of, fused_ops, names_of  # noqa: E402
from tests.op_selection import EVERYTHING  # noqa: E402

OPS = fused_ops()
HALVES = (torch.bfloat16, torch.float16)
# No float dtype holds them.
NUMBERS = (0.3, 0.7, 1.3)
KINKS = (*NUMBERS, NUMBERS[1] / NUMBERS[0], 0.0, 0.5, 1.0, 3.0, 20.0)
# Whole vectors. In what is left over after them, eager rounds some ops' steps differently.
SHAPE = (2, 4, 64)
# What the samples leave to PyTorch, besides copies and empty tensors.
UNFUSED = {
    "as_strided",
    "polygamma",
    "prims.copy_strided",
    "copy (its result is not dense)",
    "div (PyTorch rounds its steps to 16 bits)",
    "floor_divide (PyTorch rounds its steps to 16 bits)",
    "fill (PyTorch may raise an error for it)",
    "masked_fill (PyTorch may raise an error for it)",
}


def drawn(op, choices):
    choices = list(choices)
    return choices if EVERYTHING or not choices else [random.Random(str(op)).choice(choices)]


def around_kinks(dtype):
    """Three rows: what lies just below each kink, the kinks, and what lies just above."""
    kinks = torch.tensor([*KINKS, *(-kink for kink in KINKS)], dtype=dtype)
    steps = kinks.abs().clamp(min=1 / 8) * max(torch.finfo(dtype).eps, 2**-23)
    return torch.stack([kinks - steps, kinks, kinks + steps])


def sample(dtype, shape):
    if not dtype.is_floating_point:
        return torch.randint(1, 6, shape, dtype=dtype)
    x, kinks = (torch.randn(shape) * 1.5).to(dtype), around_kinks(dtype).flatten()
    x.view(-1)[torch.randperm(x.numel())[: len(kinks)]] = kinks
    return x


def usual_call(op, dtype, shape=SHAPE):
    numbers = iter(NUMBERS if dtype.is_floating_point else (2, 3, 4))
    return call_of(op, lambda name: sample(dtype, shape), numbers)


def eager_takes(call):
    try:
        call()
    except (RuntimeError, IndexError):
        return False
    return True


def run_all(calls):
    return [op(**arguments) for op, arguments in calls]


def run_all_compiled(calls):
    """Many calls share a graph, which saves time. Unconnected, each is a kernel of its own."""
    results = []
    for start in range(0, len(calls), 40):
        torch.compiler.reset()
        run = torch.compile(run_all, backend="tilewise", fullgraph=True, dynamic=False)
        results += run([tuple(call) for call in calls[start : start + 40]])
    return results


def assert_no_faults(faults, logs):
    faults = list(filter(None, faults))
    assert not faults, "\n".join(faults)
    left = {name for record in logs for name in record.left}
    assert {name for name in left if not name.endswith(("(only a copy)", "(empty)"))} <= UNFUSED


def operands_of(call):
    """The names of the tensors that are as large as the first."""
    tensors = {name: x for name, x in call.arguments.items() if torch.is_tensor(x)}
    return [name for name, x in tensors.items() if x.shape == next(iter(tensors.values())).shape]


def float_operands_of(call):
    return [name for name in operands_of(call) if call.arguments[name].is_floating_point()]


def same(a, b):
    return (a == b) | (a.isnan() & b.isnan())


# Scalars


def scalar_forms(op, dtype):
    call = usual_call(op, dtype)
    if names_of(op, "number", "float"):
        yield call
    # A backward op gets operands of one shape from autograd.
    if len(operands := float_operands_of(call)) > 1 and "backward" not in str(op):
        for name in operands:
            yield call.given(**{name: torch.tensor(NUMBERS[0])})
        if "alpha" in call.arguments:
            yield call.given(other=NUMBERS[1], alpha=1)
    if torch.is_tensor(call.arguments.get("value")):
        yield call.given(value=torch.tensor(NUMBERS[0]))


def rounded_once(call, dtype):
    """The op in float32, on the scalars that eager uses. Some of its kernels round every step."""
    eager = tree_leaves(call())
    # A norm rounds its statistics, which hides whether it has rounded its scalars.
    for name, value in () if "norm" in str(call.op) else call.arguments.items():
        if isinstance(value, float) or (torch.is_tensor(value) and not value.ndim):
            narrow = torch.as_tensor(value).to(dtype)
            other = call.given(**{name: narrow if torch.is_tensor(value) else narrow.item()})
            if all(same(a, b).all() for a, b in zip(tree_leaves(other()), eager, strict=True)):
                call = other
    # In float32, a mean that cancels would be off in its last bits of 16.
    exact = torch.float64 if "group_norm" in str(call.op) else torch.float32
    wide = tree_map_only(
        torch.Tensor, lambda x: x.to(exact) if x.dtype == dtype else x, call.arguments
    )
    return [result.to(dtype) for result in tree_leaves(call.given(**wide)())]


def scalar_fault(call, results, dtype):
    """A result must be eager's, or as near to the one that is rounded once as eager's is."""
    outcomes = map(tree_leaves, (results, call(), rounded_once(call, dtype)))
    for found, eager, best in zip(*outcomes, strict=True):
        if found.dtype != eager.dtype:
            return f"{call} gives {found.dtype}"
        found, eager, best = found.double(), eager.double(), best.double()
        excess = (found - best).abs() - (eager - best).abs()
        is_worse = ~(same(found, eager) | same(found, best) | (excess <= 0))
        # The last bit of a rare result is the op's own error.
        last_bit = torch.finfo(dtype).eps * best.abs().maximum(eager.abs())
        is_far = is_worse & ~(excess <= last_bit + 1e-6)
        if is_far.any() or is_worse.sum() > found.numel() / 100:
            return f"{call}: {int(is_worse.sum())} differ, by up to {excess[is_worse].max():.3g}"
    return None


def test_scalars_are_rounded_to_sixteen_bits_where_eager_rounds_them(logs):
    cases = [
        (call, dtype)
        for op in OPS
        for dtype in drawn(op, HALVES)
        for call in scalar_forms(op, dtype)
    ]
    cases = [(call, dtype) for call, dtype in cases if eager_takes(call)]
    pairs = zip(cases, run_all_compiled([call for call, _ in cases]), strict=True)
    assert_no_faults((scalar_fault(call, found, dtype) for (call, dtype), found in pairs), logs)


def overflowing_forms(op):
    for dtype, huge in [(torch.float16, 10**9), (torch.int8, 300), (torch.float32, 1e300)]:
        call = usual_call(op, dtype)
        # Dynamo itself refuses an `arange` that is too long.
        if "correction" in call.arguments or "arange" in str(op) or not eager_takes(call):
            continue
        yield from (call.given(**{name: huge}) for name in names_of(op, "number", "float"))
        if torch.is_tensor(call.arguments.get("value")):
            yield call.given(value=torch.tensor(huge, dtype=torch.float64))


def test_a_scalar_that_overflows_raises_eagers_error():
    def function(op, arguments):
        # With math beside it, a copy would be fused too.
        return tree_leaves(op(**arguments))[0] * 2

    for op in OPS:
        for call in drawn(op, itertools.filterfalse(eager_takes, overflowing_forms(op))):
            torch.compiler.reset()
            with pytest.raises(RuntimeError, match=r"overflow|must be in range"):
                torch.compile(function, backend="tilewise", fullgraph=True)(*call)
                pytest.fail(f"{call} raises no error.")
    # The largest that fits is still fused.
    call = usual_call(torch.ops.aten.masked_fill.Scalar, torch.float16).given(value=-65504)
    assert torch.equal(torch.compile(function, backend="tilewise")(*call), function(*call))


# Strides


def laid_out(x, order):
    return torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)


def dense(x):
    return x


def channels_last(x):
    return laid_out(x, (0, *range(2, x.ndim), 1))


def transposed(x):
    return laid_out(x, tuple(reversed(range(x.ndim))))


def with_gaps(x):
    return laid_out(torch.stack([x, x], -1), (1, 0, *range(2, x.ndim + 1)))[..., 0]


def expanded(x):
    return transposed(x)[:, :1].expand(x.shape)


LAYOUTS = (dense, channels_last, transposed, with_gaps, expanded)
# Their callers see to it that they get no other.
OWN_LAYOUTS = {
    "lift_fresh_copy": (dense,),
    "native_group_norm": (dense, channels_last),
    "native_group_norm_backward": (dense,),
}


def layout_forms(op):
    calls = (usual_call(op, dtype, (2, 4, 3, 5)) for dtype in (torch.float32, torch.int32))
    call = next(filter(eager_takes, calls))
    names, parts = operands_of(call), call.arguments.get("tensors", ())
    layouts = OWN_LAYOUTS.get(op.overloadpacket.__name__, LAYOUTS)
    if not EVERYTHING and layouts is LAYOUTS:
        choices = [(transposed, dense)]
    else:
        choices = itertools.product(layouts, repeat=min(2, len(parts or names)))
    for choice in choices:
        layouts = itertools.cycle(choice)
        changes = {name: next(layouts)(call.arguments[name]) for name in names}
        yield call.given(
            **changes, **({"tensors": [next(layouts)(x) for x in parts]} if parts else {})
        )


def strides_of(results):
    """Those of axes of size 1 mean nothing."""
    return [
        [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
        for x in tree_leaves(results)
    ]


def test_results_have_eagers_strides(logs):
    calls = [call for op in OPS for call in layout_forms(op) if eager_takes(call)]
    assert {call.op for call in calls} == set(OPS)
    faults = (
        f"{call} gives {strides_of(found)}, not {strides_of(call())}"
        for call, found in zip(calls, run_all_compiled(calls), strict=True)
        if strides_of(found) != strides_of(call())
    )
    assert_no_faults(faults, logs)


# Kinks


def kinked_call(op, dtype):
    """On every pair of kinks, their neighbours and special values, or for a reduction, on ties."""
    if torch.Tag.reduction in op.tags or "norm" in str(op):
        return call_of(op, lambda name: torch.randint(-2, 3, (4, 4, 6)).to(dtype), iter(NUMBERS))
    rest = torch.tensor([math.inf, -math.inf, math.nan, *range(4, 11)], dtype=dtype)
    points = torch.cat([around_kinks(dtype).flatten(), rest])
    axes = itertools.cycle([points[None, :], points[:, None]])
    return call_of(op, lambda name: next(axes).expand(2, 64, 64).contiguous(), iter(NUMBERS))


def results_and_gradients(run, calls):
    leaves = [
        {name: call.arguments[name].detach().requires_grad_() for name in float_operands_of(call)}
        for call in calls
    ]
    results = run([call.given(**given) for call, given in zip(calls, leaves, strict=True)])
    ends = [x for x in tree_leaves(results) if x.requires_grad]
    torch.autograd.backward(ends, [torch.full_like(x, 0.75) for x in ends])
    return [
        [
            tree_leaves(result)[0].detach(),
            *(torch.zeros_like(x) if x.grad is None else x.grad for x in given.values()),
        ]
        for result, given in zip(results, leaves, strict=True)
    ]


def has_kink(op):
    """Whether eager's gradient jumps at the slightest change, or is a loss's, with its pieces."""
    call = kinked_call(op, torch.float64)
    operands = {name: call.arguments[name] for name in float_operands_of(call)}
    moved = call.given(**{name: x + torch.randn_like(x) * 1e-9 for name, x in operands.items()})
    try:
        before, after = results_and_gradients(run_all, [call, moved])
    except RuntimeError:  # It has no gradient.
        return False
    pairs = zip(before[1:], after[1:], strict=True)
    is_smooth = all(torch.allclose(a, b, 1e-3, 1e-3, equal_nan=True) for a, b in pairs)
    return not is_smooth or "loss" in str(op)


def kink_fault(call, found):
    """At NaN, eager's vector code and its scalar code may differ, and then either will do."""
    apart = call.given(**{name: with_gaps(call.arguments[name]) for name in operands_of(call)})
    for place, (ours, *theirs) in enumerate(
        zip(found, *results_and_gradients(run_all, [call, apart]), strict=True)
    ):
        # A gradient on the wrong side of a kink is off by far more.
        bound = max(2 * torch.finfo(ours.dtype).eps, 1e-4)
        is_near = [torch.isclose(ours, eager, 4 * bound, bound, equal_nan=True) for eager in theirs]
        if (is_wrong := ~(is_near[0] | is_near[1])).any():
            return f"{call}, value {place}: {ours[is_wrong][0]}, not {theirs[0][is_wrong][0]}"
    return None


def test_gradients_at_kinks_and_thresholds_are_eagers(logs):
    ops = [op for op in OPS if "backward" not in str(op) and has_kink(op)]
    names = {op.overloadpacket.__name__ for op in ops}
    assert names >= {
        "abs",
        "amax",
        "clamp",
        "hardtanh",
        "logit",
        "maximum",
        "softplus",
        "threshold",
    }
    assert "sin" not in names
    dtypes = (*HALVES, torch.float32, torch.float64) if EVERYTHING else HALVES
    calls = [kinked_call(op, dtype) for op in ops for dtype in drawn(op, dtypes)]
    calls = list(filter(eager_takes, calls))
    pairs = zip(calls, results_and_gradients(run_all_compiled, calls), strict=True)
    assert_no_faults(itertools.starmap(kink_fault, pairs), logs)
