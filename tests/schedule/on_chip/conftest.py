import pytest

from tilewise.targets.catalog import load_target


@pytest.fixture(scope="session")
def one_core(tmp_path_factory):
    """An A2 with one core, so that even a few tiles keep its pipeline full."""
    path = tmp_path_factory.mktemp("targets") / "one-core.toml"
    path.write_text('format = 1\nmemory.bytes = 196608\n[tiles]\nlike = "ascend-a2"\ncores = 1\n')
    return load_target(path)
