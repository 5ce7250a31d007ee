from packwell.graph.lowering.dispatch import LOWERINGS
from packwell.graph.operations.properties import OPERATIONS


def test_every_operation_has_a_lowering_and_every_lowering_an_operation():
    assert LOWERINGS.keys() == OPERATIONS.keys()
