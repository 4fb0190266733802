import os
import time

import pytest

from tools.isolation import Failed, Worker


def test_each_kind_of_failure_is_named_and_the_next_call_gets_a_new_process():
    with Worker(most_seconds=120) as worker:
        first = worker.call(os.getpid)
        assert worker.call(os.getpid) == first
        with pytest.raises(Failed, match="ValueError: invalid literal"):
            worker.call(int, "x")
        assert worker.call(os.getpid) != first
        with pytest.raises(Failed, match="status 7"):
            worker.call(os._exit, 7)
    with Worker(most_seconds=0.1) as worker, pytest.raises(Failed, match="No answer"):
        worker.call(time.sleep, 60)
