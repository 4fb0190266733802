import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewise as tw

only_posix = pytest.mark.skipif(os.name != "posix", reason="Needs fork and signals.")


def output_of(program):
    preamble = """
import os, signal, threading, time
import numpy as np, psutil
import tilewise as tw

def threads():
    return {one.id: one.user_time + one.system_time for one in psutil.Process().threads()}
"""
    command = [sys.executable, "-c", preamble + textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.fixture(autouse=True)
def no_count_chosen(monkeypatch):
    monkeypatch.setattr("tilewise.runtime.cpu.threads._chosen_count", None)


def test_the_count_that_is_set_wins_over_the_variable(monkeypatch):
    monkeypatch.setenv("TILEWISE_NUM_THREADS", " 5 ")
    assert tw.get_num_threads() == 5
    tw.set_num_threads(2)
    assert tw.get_num_threads() == 2


def test_a_bad_count_is_refused(monkeypatch):
    monkeypatch.setenv("TILEWISE_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="TILEWISE_NUM_THREADS is 'many'"):
        tw.get_num_threads()
    with pytest.raises(ValueError, match="at least 1"):
        tw.set_num_threads(0)
    with pytest.raises(TypeError, match="integer"):
        tw.set_num_threads(1.5)


def test_many_python_threads_compile_and_call_at_once():
    tw.set_num_threads(3)
    shared = tw.kernel(lambda x, n: np.sqrt(x * x + n) / 3)

    def work(number):
        own = tw.kernel(lambda x: x * number)
        for size in (number, 600_000):
            x = np.arange(size, dtype=["float32", "float64"][number % 2])[::-1]
            np.testing.assert_array_equal(shared(x, number), shared.__wrapped__(x, number))
            np.testing.assert_array_equal(own(x), x * number)
        return number

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(16))) == list(range(16))


def test_only_large_calls_start_threads_and_no_framework_is_imported():
    assert output_of("""
        import sys
        tw.set_num_threads(3)
        before = len(threads()) - 1
        tw.sin([0.0] * 4096)
        print(len(threads()) - before)
        tw.sin(np.ones(2**22, np.float32))
        print(len(threads()) - before, *{"dask", "torch", "onnx"} & set(sys.modules))
    """) == ["1", "3"]


@only_posix
def test_a_child_forked_in_the_midst_of_work_compiles_and_uses_threads():
    statuses = output_of("""
        tw.set_num_threads(2)
        x = np.ones(2**22, np.float32)
        tw.sqrt(x)
        busy = True

        def keep_busy():
            n = 0
            while busy:
                n += 1
                tw.kernel(lambda x: np.sqrt(x) + n)(x)

        thread = threading.Thread(target=keep_busy)
        thread.start()
        for n in range(4):
            time.sleep(0.02)
            if (child := os.fork()) == 0:
                signal.alarm(100)
                right = (tw.kernel(lambda x: np.sqrt(x) / 2 - n)(x) == 0.5 - n).all()
                os._exit(0 if right and len(threads()) == 2 else 1)
            print(os.waitpid(child, 0)[1], flush=True)
        busy = False
    """)
    assert statuses == ["0"] * 4


@only_posix
@pytest.mark.parametrize(
    "call", ["tw.kernel(lambda x: np.sqrt(x))(x)", "tw.kernel(lambda x: math.sqrt(x))(x)"]
)
def test_a_fork_waits_for_the_imports_of_a_first_call(call):
    assert output_of(f"""
        import contextlib, math, sys
        from importlib.machinery import PathFinder
        x, started = np.ones(4), threading.Event()

        class SlowFinder:
            def find_spec(self, name, *_):
                spec = PathFinder.find_spec(name, *_)
                if name.startswith("tilewise.") and not started.is_set():
                    run = spec.loader.exec_module
                    spec.loader.exec_module = lambda it: (started.set(), time.sleep(0.5), run(it))
                    return spec

        def call():
            with contextlib.suppress(TypeError):
                {call}

        sys.meta_path.insert(0, SlowFinder())
        threading.Thread(target=call).start()
        assert started.wait(60)
        if (child := os.fork()) == 0:
            signal.alarm(20)
            call()
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """) == ["0"]


@only_posix
def test_ctrl_c_stops_a_long_call_and_the_next_one_works():
    assert (
        output_of("""
        tw.set_num_threads(2)
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @tw.kernel
        def slow(x):
            for _ in range(100):
                x = tw.cos(x)
            return x

        x, out = np.ones(2**24, np.float32), np.zeros(2**24, np.float32)

        def interrupt_once_begun():
            while not out[0]:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt_once_begun).start()
        try:
            slow(x, out=out)
        except KeyboardInterrupt:
            done = np.count_nonzero(out)
            time.sleep(0.2)
            print(done < out.size, done == np.count_nonzero(out), tw.sqrt(x).all())
    """)
        == ["True"] * 3
    )


@only_posix
def test_a_child_forked_while_another_thread_expands_a_kernel_can_compile():
    assert output_of("""
        from tilewise.frontends.python import traced_function

        expand, begun = traced_function.expand, threading.Event()

        def stall(*_):
            traced_function.expand = expand
            begun.set()
            time.sleep(100)

        traced_function.expand = stall
        threading.Thread(target=tw.abs, args=[1.0], daemon=True).start()
        begun.wait()
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(int(tw.sqrt(4.0) != 2))
        print(os.waitpid(child, 0)[1])
    """) == ["0"]


def test_the_caller_does_all_the_work_if_no_thread_can_start():
    assert output_of("""
        from tilewise.runtime.cpu import pool
        pool.start_thread = lambda *_: -1
        tw.set_num_threads(64)
        before = len(threads())
        print((tw.sqrt(np.full(2**23, 4, np.float32)) == 2).all(), len(threads()) - before)
    """) == ["True", "0"]


@pytest.mark.parametrize("call", ["tw.sin(x)", "tw.softmax(x)", "tw.sum(x, 0)"])
def test_a_worker_takes_part_and_then_sleeps(call):
    assert output_of(f"""
        tw.set_num_threads(2)
        x, before = np.ones((2048, 2048), np.float32), threads()
        {call}
        [worker] = threads().keys() - before.keys()
        deadline = time.monotonic() + 100
        while threads()[worker] < 0.1 and time.monotonic() < deadline:
            {call}
        time.sleep(0.2)
        busy = threads()[worker]
        time.sleep(0.5)
        print(busy >= 0.1, threads()[worker] == busy)
    """) == ["True", "True"]


def test_other_python_threads_run_during_a_call():
    assert output_of("""
        import sys
        sys.setswitchinterval(1000)
        tw.set_num_threads(1)
        x, out, seen = np.ones(2**24), np.zeros(2**24), []
        tw.sin(x)

        def watch():
            while not out[-1] and not seen:
                time.sleep(0.0001)
                seen.extend([True] * bool(out[0] and not out[-1]))

        thread = threading.Thread(target=watch)
        thread.start()
        tw.sin(x, out=out)
        thread.join()
        print(*seen)
    """) == ["True"]


def test_too_little_memory_for_a_result_or_the_arena_is_an_error():
    row = np.broadcast_to(np.float64(1), (2**28,))
    with pytest.raises(MemoryError):
        tw.add(row[:, None], row)
    huge = np.broadcast_to(np.float64(1), (2, 2**28, 2**28))
    with pytest.raises(MemoryError):
        tw.kernel(lambda x: (x.sum(0) * x.sum(0).T).sum())(huge)
    assert tw.add(row[:3, None], row[:5]).sum() == 30
