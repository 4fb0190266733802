import pytest

from tilewise.ir.loops import Compute, leaves
from tilewise.ir.verifier import faults, program_faults
from tilewise.schedule import pipeline


@pytest.fixture(scope="session", autouse=True)
def every_program_is_verified():
    passes_in_turn, verified = pipeline.passes_in_turn, set()

    def verifying(*arguments):
        for name, program in passes_in_turn(*arguments):
            yield name, program
        assert not program_faults(program)
        loops = [loop for loop in leaves(program.body) if isinstance(loop, Compute)]
        graphs = {loop.graph for loop in loops}
        graphs |= {table.function for loop in loops for table in loop.tables}
        for graph in graphs - verified:
            assert not faults(graph)
            verified.add(graph)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "passes_in_turn", verifying)
        yield
