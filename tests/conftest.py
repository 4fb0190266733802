import pytest

from tilewise.ir.verifier import faults
from tilewise.schedule.stages import Schedule


@pytest.fixture(scope="session", autouse=True)
def every_stage_is_verified():
    make, verified = Schedule.__init__, set()

    def make_and_verify(schedule, *arguments):
        make(schedule, *arguments)
        graphs = {loop.graph for nest in schedule.nests for loop in nest.loops}
        for stage in schedule.stages:
            graphs |= {stage.graph, *(table.function for table in stage.tables)}
        for graph in graphs - verified:
            assert not faults(graph)
            verified.add(graph)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Schedule, "__init__", make_and_verify)
        yield
