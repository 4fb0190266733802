import pytest


@pytest.fixture(autouse=True)
def logs():
    """The back end's log. PyTorch's results are right too, so a test fails if it stood in."""
    torch = pytest.importorskip("torch")
    from tools.opinfo import fallbacks, graph_logs

    torch.compiler.reset()
    torch.manual_seed(0)
    with graph_logs() as records:
        yield records
    assert not fallbacks(records)


@pytest.fixture
def programs(monkeypatch):
    """Each program that is scheduled. Kernels of earlier tests are not taken over."""
    from tilewise.frontends.torch import running

    scheduled, schedule = [], running.schedule_on_tensors

    def spy(*arguments):
        scheduled.append(schedule(*arguments))
        return scheduled[-1]

    monkeypatch.setattr("tilewise.frontends.torch.fusion._kernels", {})
    monkeypatch.setattr(running, "schedule_on_tensors", spy)
    return scheduled
