"""A graph of primitives as the code of one loop, for any machine and any vector width."""

import ctypes
from unittest import mock

import numpy as np

from tilewise.codegen.cpu import loop
from tilewise.codegen.cpu.width import choose_width
from tilewise.codegen.llvm.builder import Module
from tilewise.codegen.llvm.codegen import NativeFunction
from tilewise.codegen.operands import Operand, Pattern


def loop_text(graph, machine, width=None):
    nodes, module = (*graph.inputs, *graph.outputs), Module(machine)
    operands = tuple(Operand(Pattern.DENSE_ROWS, node.dtype) for node in nodes)
    code = loop.LoopCode(graph, operands, (None,) * len(graph.outputs), False, False, False)
    with mock.patch.object(loop, "choose_width", lambda *given: width or choose_width(*given)):
        code.add_to(module, "loop")
    return module.text()


def run_loop(text, machine, arrays):
    code = NativeFunction(text, "loop", machine)
    streams = [number for array in arrays for number in (array.ctypes.data, array.itemsize, 0)]
    registers = np.array([len(arrays[0]), 1, 0, 0, *streams], np.int64)
    in_order = np.arange(len(registers), dtype=np.int64)
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(code.address)
    run(registers.ctypes.data, in_order.ctypes.data)
