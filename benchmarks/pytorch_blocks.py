"""The back end of torch.compile on blocks and small programs, beside Inductor and eager."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from benchmarks.pytorch_peers import beside_peers, contenders
from benchmarks.report import Table
from benchmarks.scaling import snake
from benchmarks.timing import Options, fastest_seconds

# The classes of the transformers library, by their names in its table.
ACTIVATIONS = (
    *("gelu", "gelu_10", "gelu_accurate", "gelu_fast", "gelu_new", "gelu_python"),
    *("gelu_pytorch_tanh", "laplace", "mish", "quick_gelu", "relu2", "silu"),
)


def _rms_norm(x: Any, residual: Any, weight: Any) -> Any:
    total = x + residual
    return weight * (total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)), total


def _rotary(q: Any, k: Any, cos: Any, sin: Any) -> Any:
    def turned(x: Any) -> Any:
        half = x.shape[-1] // 2
        return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin

    return turned(q), turned(k)


def _focal_loss(logits: Any, labels: Any) -> Any:
    p = logits.sigmoid()
    entropy = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    right = p * labels + (1 - p) * (1 - labels)
    return ((0.25 * labels + 0.75 * (1 - labels)) * entropy * (1 - right) ** 2).mean()


def _lstm_gates(gates: Any, cell: Any) -> Any:
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def _group_norm(x: Any, weight: Any, bias: Any) -> Any:
    return functional.silu(functional.group_norm(x, 32, weight, bias))


def _ddim_step(x: Any, noise: Any, alphas: Any, now: Any, then: Any) -> Any:
    plain, prompted = noise.chunk(2)
    guided, alpha, earlier = plain + 7.5 * (prompted - plain), alphas[now], alphas[then]
    image = ((x - (1 - alpha).sqrt() * guided) / alpha.sqrt()).clamp(-1, 1)
    return earlier.sqrt() * image + (1 - earlier).sqrt() * guided


def _gaussian_mixture(x: Any, means: Any, log_scales: Any, logits: Any) -> Any:
    z = (x[:, None] - means) / log_scales.exp()
    densities = (-0.5 * z * z - log_scales).sum(-1)
    return -(densities + logits.log_softmax(0)).logsumexp(-1).mean()


def _mamba_scan(x: Any, delta: Any, a: Any, b: Any, c: Any) -> Any:
    state, outputs = torch.zeros(len(x), *a.shape), []
    for step in range(x.shape[1]):
        rate = delta[:, step, :, None]
        state = (rate * a).exp() * state + rate * b[:, step, None] * x[:, step, :, None]
        outputs.append((state * c[:, step, None]).sum(-1))
    return torch.stack(outputs, 1)


def _spline_flow(x: Any, widths: Any, heights: Any, slopes: Any) -> Any:
    """A monotone rational-quadratic spline on the unit interval, and its log-derivative."""
    xs, ys = (
        functional.pad((0.02 + 0.84 * sizes.softmax(-1)).cumsum(-1), (1, 0))
        for sizes in (widths, heights)
    )
    place = (x[..., None] >= xs[..., 1:-1]).sum(-1, keepdim=True)
    (x0, x1), (y0, y1), (d0, d1) = (
        [knots.gather(-1, place + side)[..., 0] for side in (0, 1)]
        for knots in (xs, ys, functional.softplus(slopes) + 0.1)
    )
    t, slope = (x - x0) / (x1 - x0), (y1 - y0) / (x1 - x0)
    below = slope + (d0 + d1 - 2 * slope) * t * (1 - t)
    y = y0 + (y1 - y0) * (slope * t * t + d0 * t * (1 - t)) / below
    rise = slope**2 * (d1 * t * t + 2 * slope * t * (1 - t) + d0 * (1 - t) ** 2)
    return (0.5 * y * y - rise.log() + 2 * below.log()).mean()


def _nerf(points: Any, *layers: Any) -> Any:
    waves = [wave(points * 2**octave) for octave in range(10) for wave in (torch.sin, torch.cos)]
    h = torch.cat([points, *waves], -1)
    for weight, bias in zip(layers[:-2:2], layers[1:-2:2], strict=True):
        h = functional.linear(h, weight, bias).relu()
    h = functional.linear(h, *layers[-2:])
    depth = functional.softplus(h[..., 3]) / 32
    shares = (1 - (-depth).exp()) * (depth - depth.cumsum(-1)).exp()
    return (shares[..., None] * h[..., :3].sigmoid()).sum(1).square().mean()


def _box_iou_loss(boxes: Any, targets: Any) -> Any:
    """The generalized IoU, of boxes given by a corner and the logarithms of their sides."""
    lows = boxes[:, :2], targets[:, :2]
    sides = boxes[:, 2:].exp(), targets[:, 2:].exp()
    highs = lows[0] + sides[0], lows[1] + sides[1]

    def area(lengths: Any) -> Any:
        return lengths[:, 0] * lengths[:, 1]

    shared = area((torch.minimum(*highs) - torch.maximum(*lows)).clamp(min=0))
    union, hull = sum(map(area, sides)) - shared, area(torch.maximum(*highs) - torch.minimum(*lows))
    return (2 - shared / union - union / hull).mean()


def _cases() -> Iterator[tuple[str, Callable[..., Any], list[Any]]]:
    from transformers.activations import ACT2FN

    def leaves(*shapes: tuple[int, ...]) -> list[Any]:
        return [torch.randn(shape, requires_grad=True) for shape in shapes]

    for name in ACTIVATIONS:
        yield name, ACT2FN[name], leaves((128, 3072))
    yield "rms_norm", _rms_norm, leaves((512, 768), (512, 768), (768,))
    angles = torch.randn(256, 64)
    heads = leaves((1, 12, 256, 64), (1, 12, 256, 64))
    yield "rotary", _rotary, [*heads, angles.cos(), angles.sin()]
    yield "focal_loss", _focal_loss, [*leaves((4096, 80)), (torch.rand(4096, 80) < 0.1).float()]
    yield "lstm_gates", _lstm_gates, leaves((128, 4096), (128, 1024))
    yield "group_norm", _group_norm, leaves((2, 256, 32, 32), (256,), (256,))
    alpha = (torch.rand(128, 1) + 0.5).requires_grad_()
    yield "snake", partial(snake, sin=torch.sin), [*leaves((1, 128, 2048)), alpha]
    latents = torch.randn(1, 4, 64, 64), torch.randn(2, 4, 64, 64)
    times = torch.linspace(0.999, 0.01, 1000), torch.tensor([500]), torch.tensor([480])
    yield "ddim_step", _ddim_step, [*latents, *times]
    yield "mixture", _gaussian_mixture, [torch.randn(2048, 16), *leaves((32, 16), (32, 16), (32,))]
    signals = torch.randn(2, 32, 256), torch.rand(2, 32, 256), -torch.rand(256, 16)
    yield "mamba_scan", _mamba_scan, [*signals, torch.randn(2, 32, 16), torch.randn(2, 32, 16)]
    knots = leaves((1024, 16, 8), (1024, 16, 8), (1024, 16, 9))
    yield "spline_flow", _spline_flow, [torch.rand(1024, 16), *knots]
    network = [torch.nn.Linear(*sizes) for sizes in ((63, 64), (64, 64), (64, 64), (64, 4))]
    weights = [weight for layer in network for weight in layer.parameters()]
    yield "nerf", _nerf, [torch.rand(256, 32, 3), *weights]
    yield "box_iou_loss", _box_iou_loss, [*leaves((32768, 4)), torch.randn(32768, 4)]
    labels = torch.randint(1000, (512,))
    yield "cross_entropy", functional.cross_entropy, [*leaves((512, 1000)), labels]


def _seconds(block: Callable[..., Any], arguments: list[Any], rounds: int) -> dict[str, float]:
    wanted = [argument for argument in arguments if argument.requires_grad]
    results = block(*arguments)
    gradients = list(map(torch.randn_like, results if isinstance(results, tuple) else [results]))

    def step(function: Callable[..., Any]) -> Any:
        found = function(*arguments)
        return found, torch.autograd.grad(found, wanted, gradients) if wanted else ()

    steps = {who: partial(step, function) for who, function in contenders(block).items()}
    torch.testing.assert_close(steps["ours"](), steps["eager"](), rtol=1e-4, atol=1e-3)
    return fastest_seconds(steps, rounds, tries=6)


def blocks(options: Options) -> Table:
    torch.manual_seed(0)
    cases = {
        name: partial(_seconds, block, arguments, options.rounds(15))
        for name, block, arguments in _cases()
        if options.chosen([name])
    }
    caption = "A forward and backward pass in float32: how many times as fast as each peer"
    return beside_peers(caption, "block", cases, options)
