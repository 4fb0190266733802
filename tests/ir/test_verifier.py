import pytest

from tilewise.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32
from tilewise.ir.graph import Graph
from tilewise.ir.node import Node, input_node
from tilewise.ir.primitives import Primitive
from tilewise.ir.verifier import faults

X, N = input_node(0, FLOAT32), input_node(1, INT32)
MIXED = Node(Primitive.ADD, FLOAT32, (X, N))


def test_a_sound_graph_has_no_faults():
    less = Node(Primitive.LESS, BOOL, (N, N))
    assert not faults(Graph((X, N), (Node(Primitive.SELECT, FLOAT32, (less, X, X)),)))


@pytest.mark.parametrize(
    "node",
    [
        MIXED,
        Node(Primitive.SQRT, INT32, (N,)),
        Node(Primitive.FMA, FLOAT32, (X, X)),
        Node(Primitive.LESS, FLOAT32, (X, X)),
        Node(Primitive.BITCAST, FLOAT64, (X,)),
        Node(Primitive.SELECT, FLOAT32, (N, X, X)),
        Node(Primitive.CALL, FLOAT32, (X,), Graph((X, N), (X,))),
        Node(Primitive.CALL, FLOAT32, (X, N), Graph((X, N), (MIXED,))),
        Node("sin", FLOAT32, (X,)),
        input_node(2, FLOAT32),
    ],
    ids=str,
)
def test_each_kind_of_damage_is_found(node):
    assert len(faults(Graph((X, N), (node,)))) == 1


def test_inputs_out_of_order_are_found():
    assert faults(Graph((N, X), (X,)))
