"""Models written in ONNX's text syntax."""

import onnx.parser

MAP = "float[1,4,3,3]"


def parse(body, *, inputs=f"{MAP} x", outputs=f"{MAP} y", constants="", opset=17, functions=""):
    """`constants` is like "float c = {2}"; `functions` are in the domain "local"."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    stored = f"<{constants}>" if constants else ""
    return onnx.parser.parse_model(
        f"{header} g ({inputs}) => ({outputs}) {stored} {{ {body} }} {functions}"
    )


def function(name, body):
    return f'<domain: "local", opset_import: ["": 17, "local": 1]> {name} (a) => (b) {{ {body} }}'


GELU_CONSTANTS = "float root = {1.4142135}, float one = {1}, float half = {0.5}"
GELU_GATE = "s = Div(x, root) e = Erf(s) gate = Add(e, one) "
USUAL_GELU = GELU_GATE + "p = Mul(x, gate) y = Mul(p, half)"
HALF_FIRST_GELU = GELU_GATE + "p = Mul(half, x) y = Mul(gate, p)"
