"""Run a deployed folder on this machine, in float."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from tilewise._errors import BadValueError
from tilewise.frontends.onnx.loader import load_model
from tilewise.frontends.onnx.reader import load
from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.deploy.manifest import Manifest
from tilewise.npu.simulation.running import Outputs, open_model


@contextmanager
def open_chain(
    manifest: Manifest, *, compiled: bool = True
) -> Iterator[Callable[[Mapping[str, Array]], Outputs]]:
    """Yield a function from the model's inputs to its outputs, both by name.

    With `compiled`, a stage that has an object runs as Tilewise's own kernel, which gives its bits.
    """
    with ExitStack() as stack:
        runs: list[Callable[[dict[str, Array]], Outputs]] = []
        for stage in manifest.stages:
            path = manifest.path(stage["file"])
            if compiled and "object" in stage:
                runs.append(load(path).run)
            else:
                label = f"the inputs of {stage['file']}"
                runs.append(stack.enter_context(open_model(load_model(path), label)))

        def run(inputs: Mapping[str, Array]) -> Outputs:
            tensors = dict(inputs)
            for stage, run_stage in zip(manifest.stages, runs, strict=True):
                tensors |= run_stage({name: tensors[name] for name in stage["inputs"]})
                if missing := set(stage["outputs"]).difference(tensors):
                    raise BadValueError(
                        f"{manifest.path(stage['file'])} does not give '{min(missing)}', as the "
                        "manifest says. Deploy again."
                    )
            return {name: tensors[name] for name in manifest.outputs}

        yield run
