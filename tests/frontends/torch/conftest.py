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
