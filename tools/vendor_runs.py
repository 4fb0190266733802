"""Run jobs in the environments of tools/vendor_envs.sh, and keep the outcomes of unchanged ones."""

import hashlib
import pickle
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilewise.npu.vendors import compiler
from tilewise.npu.vendors.jobs import Outcome, VendorJob, read_outcome, read_result, write_job

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / "build" / "judges" / "outcomes"

_ENVIRONMENTS = {"rknn-toolkit2": ROOT / ".venv-rknn", "onnxruntime-qnn": ROOT / ".venv-qnn"}
# Runs the worker that the first argument names, with the toolkit's own choice of a mix.
_AUTO_HYBRID = """
import functools, os, runpy, sys
from rknn.api import RKNN
RKNN.build = functools.partialmethod(RKNN.build, auto_hybrid=True)
sys.argv.pop(0)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_jobs(jobs: Sequence[VendorJob]) -> list[Outcome]:
    """Each compiler is started once, for the jobs that it has not done before."""
    CACHE.mkdir(parents=True, exist_ok=True)
    paths = [CACHE / _digest(job) for job in jobs]
    for name, environment in _ENVIRONMENTS.items():
        new = {
            path: job
            for path, job in zip(paths, jobs, strict=True)
            if job.deployment.target.toolchain.name == name and not path.exists()
        }
        outcomes = compiler.run_vendor(environment, list(new.values())) if new else []
        for path, outcome in zip(new, outcomes, strict=True):
            if outcome.status == "missing":
                raise SystemExit(f"{outcome.message}\nBuild it: tools/vendor_envs.sh")
            path.write_bytes(pickle.dumps(outcome))
    return [pickle.loads(path.read_bytes()) for path in paths]


def run_auto_hybrid(job: VendorJob) -> Outcome:
    """As rknn-toolkit2 builds the job with `auto_hybrid=True`."""
    path, name = CACHE / f"{_digest(job)}-auto-hybrid", "rknn-toolkit2"
    if not path.exists():
        worker = Path(compiler.__file__).with_name("workers") / "rknn_worker.py"
        with tempfile.TemporaryDirectory() as scratch:
            write_job(job, folder := Path(scratch, "job"))
            command = [_ENVIRONMENTS[name] / "bin/python", "-c", _AUTO_HYBRID, worker, folder]
            subprocess.run(command, check=True, capture_output=True)
            path.write_bytes(pickle.dumps(read_outcome(name, folder, read_result(folder))))
    return pickle.loads(path.read_bytes())


def _digest(job: VendorJob) -> str:
    """Of all that the compiler is given, its pinned version, and the code that drives it."""
    digest = hashlib.sha256(job.deployment.target.toolchain.name.encode())
    code = sorted(Path(compiler.__file__).parent.glob("workers/*.py"))
    with tempfile.TemporaryDirectory() as scratch:
        write_job(job, Path(scratch, "job"))
        for path in [ROOT / "tools/vendor_envs.sh", *code, *sorted(Path(scratch).glob("job/*"))]:
            if path.suffix == ".npz":
                with np.load(path) as arrays:
                    digest.update(b"".join(array.tobytes() for array in arrays.values()))
            else:
                digest.update(path.read_bytes())
    return digest.hexdigest()
