from tests.fake_gpu import gpu  # noqa: F401
