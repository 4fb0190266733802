"""Run a vendor's compiler in the user's own Python for it, whose packages clash with ours."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from tilewise._errors import BadTypeError, UnsupportedError
from tilewise._files import AnyPath
from tilewise.npu.vendors.jobs import (
    Outcome,
    VendorJob,
    as_sentence,
    read_build,
    read_outcome,
    read_result,
    write_job,
)
from tilewise.targets.target import Target

# By `toolchain.name` in the target file, which is also the package to install.
_WORKERS = {"rknn-toolkit2": "rknn_worker.py", "onnxruntime-qnn": "qnn_worker.py"}

_POLL_SECONDS = 0.25
# A compiler that is at work uses the processor, even while it loads from a slow disk.
_IDLE_SECONDS = 30
# Builds of 30 MB take about 10 s, so these leave a slow machine room.
_JOB_SECONDS = 300
_JOB_SECONDS_PER_MEGABYTE = 10


def check_vendor(python: AnyPath, target: Target) -> None:
    """Refuse, before any work is done, a target whose compiler Tilewise can't run."""
    if not isinstance(python, str | os.PathLike):
        raise BadTypeError(f"vendor is {type(python).__name__}. Give a Python interpreter's path.")
    name = target.toolchain.name.lower()
    if not target.takes_onnx or name not in _WORKERS:
        builder = target.toolchain.name if target.takes_onnx else "Tilewise itself"
        raise UnsupportedError(
            f"--vendor runs {' or '.join(_WORKERS)}, and {target.name} is built by {builder}. "
            "Leave --vendor out."
        )
    if name == "rknn-toolkit2" and not target.toolchain.platform:
        raise UnsupportedError(
            f"The target file of {target.name} does not say what {name} calls the chip. "
            'Add it under [toolchain], like: platform = "rk3588"'
        )
    # The provider takes a name that it does not know for no chip at all, and says nothing.
    if name == "onnxruntime-qnn" and not (target.toolchain.platform or "0").isdecimal():
        raise UnsupportedError(
            f"The target file of {target.name} has the platform {target.toolchain.platform!r}, "
            f'and {name} needs the number of the chip\'s soc_model, like: platform = "69"'
        )


def run_vendor(python: AnyPath, jobs: Sequence[VendorJob]) -> list[Outcome]:
    """Build jobs for one compiler, and simulate their inputs. No device is ever opened.

    A compiler that is missing, crashes or hangs is an outcome, not an error. Starting one takes
    seconds, so give it all the jobs at once.
    """
    for job in jobs:
        check_vendor(python, job.deployment.target)
    (name,) = {job.deployment.target.toolchain.name.lower() for job in jobs}
    program = _interpreter(python)
    if program is None:
        return [_missing(name, python, "there is no such program")] * len(jobs)
    worker = Path(__file__).with_name("workers") / _WORKERS[name]
    with tempfile.TemporaryDirectory(prefix="tilewise-") as scratch:
        folders = [Path(scratch, str(index)) for index in range(len(jobs))]
        for job, folder in zip(jobs, folders, strict=True):
            write_job(job, folder)
        outcomes: list[Outcome] = []
        # A worker that hangs is ended, and the next one does the other jobs.
        while waiting := folders[len(outcomes) :]:
            try:
                ending = _run([program, worker, *waiting], waiting, jobs[len(outcomes) :])
            except OSError as error:
                return [_missing(name, python, f"it can't be run ({error.strerror})")] * len(jobs)
            if not (waiting[0] / "log").exists():  # It never started, nor would another.
                return outcomes + [_failure(name, python, waiting[0], ending)] * len(waiting)
            for folder in waiting:
                if (result := read_result(folder)) is None:
                    outcomes.append(_failure(name, python, folder, ending))
                    break
                crash = result.get("exit")
                outcomes.append(
                    read_outcome(name, folder, result)
                    if crash is None
                    else _failure(name, python, folder, crash)
                )
        return outcomes


def _interpreter(python: AnyPath) -> str | None:
    """From a path, a command's name, or a virtual environment's folder."""
    given = os.path.expanduser(python)  # noqa: PTH111 - Path would raise for an unknown ~user
    inside = (os.path.join(given, folder, "python") for folder in ("bin", "Scripts"))  # noqa: PTH118
    found = next(filter(None, map(shutil.which, (given, *inside))), None)
    # Not resolved: it is the link that puts a Python in its virtual environment.
    return found and str(Path(found).absolute())


def _run(
    command: Sequence[AnyPath], folders: Sequence[Path], jobs: Sequence[VendorJob]
) -> int | str:
    """The worker's exit status, or why it was stopped."""
    scratch = folders[0].parent
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "TMPDIR": str(scratch)}
    with (scratch / "log").open("wb") as log:
        process = psutil.Popen(
            command, cwd=scratch, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        for folder, job in zip(folders, jobs, strict=True):
            if (hang := _watch(process, folder, job.patience)) is not None:
                return hang
        return int(process.poll() or 0)
    finally:
        for member in _family(process):
            with suppress(psutil.Error):
                member.kill()
        process.wait()


def _watch(process: psutil.Popen, folder: Path, patience: float) -> str | None:
    """Wait for one job to end. Time is counted in polls, so a laptop's sleep is no hang."""
    megabytes = sum(path.stat().st_size for path in list(folder.glob("*.npz"))) / 1e6
    megabytes += sum(path.stat().st_size for path in folder.glob("model.onnx*")) / 1e6
    limit = patience * (_JOB_SECONDS + _JOB_SECONDS_PER_MEGABYTE * megabytes)
    waited = idle = used = 0.0
    while process.poll() is None and read_result(folder) is None:
        with suppress(psutil.TimeoutExpired):
            process.wait(_POLL_SECONDS)
        before, used = used, _processor_seconds(process)
        waited, idle = waited + _POLL_SECONDS, idle + _POLL_SECONDS if used == before else 0
        if idle >= _IDLE_SECONDS:
            return f"did nothing for {idle:.0f} s"
        if waited >= limit:
            return f"was not done after {waited:.0f} s"
    return None


def _family(process: psutil.Process) -> list[psutil.Process]:
    """With its descendants, since the user's Python may be a script that starts the real one."""
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def _processor_seconds(process: psutil.Process) -> float:
    seconds = 0.0
    for member in _family(process):
        with suppress(psutil.Error):
            seconds += sum(member.cpu_times()[:2])
    return seconds


def _failure(name: str, python: AnyPath, folder: Path, ending: int | str) -> Outcome:
    started = (folder / "log").exists()
    log = (folder if started else folder.parent) / "log"
    last = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])
    words = f" Its last words: {as_sentence(last)}" if last else ""
    way_out = f"Build the model with {name} yourself, or leave --vendor out."
    if isinstance(ending, str):
        status, event = "hung", f"hung: it {ending}"
    elif started or ending < 0:
        how = f"signal {-ending}" if ending < 0 else f"exit status {ending}"
        status, event = "crashed", f"crashed, with {how}"
    else:
        return _missing(name, python, last or f"it ended with exit status {ending}")
    if (build := read_build(folder)) is not None:
        return read_outcome(name, folder, {"message": f"its simulator {event}", **build})
    return Outcome(name, status, message=f"{name} {event}.{words} {way_out}")


def _missing(name: str, python: AnyPath, cause: str) -> Outcome:
    message = (
        f"{name} can't be started by {os.fspath(python)}: {as_sentence(cause)} "
        f"Give --vendor the python of an environment in which {name} is installed."
    )
    return Outcome(name, "missing", message=message)
