"""Eager calls work without PyTorch's private names."""

import subprocess
import sys

import pytest

pytest.importorskip("torch")

# PyTorch's own Python code needs some of the names, so they are missing only while ours loads.
_PROGRAM = """
import torch, tilewise as tw
from torch.fx.experimental.proxy_tensor import make_fx

frames = torch._C._dynamo.eval_frame
names = ["_is_tracing", "_len_torch_dispatch_stack", "_are_functorch_transforms_active"]
hidden = [(torch._C, name) for name in names]
hidden += [(frames, it) for it in ("_FrameAction", "_FrameExecStrategy", "set_code_exec_strategy")]
hidden += [(torch._C._dynamo.guards, "_empty_strided_cpu")]
saved = [getattr(*it) for it in hidden]
for it in hidden:
    delattr(*it)
import tilewise.interop.torch.calling
from tilewise.interop.torch.compat import allocator
assert allocator()((2, 3), (1, 2), torch.int8).stride() == (1, 2)
for it, value in zip(hidden, saved):
    setattr(*it, value)

x = torch.linspace(-1, 1, 5, requires_grad=True)
close = torch.testing.assert_close
close(tw.sin(x.detach()), x.sin())
close(tw.sin(x.detach(), out=torch.empty(5)), x.sin())
close(torch.autograd.grad(tw.sin(x).sum(), x)[0], x.cos())
close(torch.func.vmap(torch.func.jacfwd(tw.sin))(x), x.cos())
close(make_fx(lambda x: tw.sin(x))(torch.zeros(5))(x), x.sin())
"""


def test_eager_calls_take_the_public_way():
    done = subprocess.run([sys.executable, "-c", _PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
