import onnx

from tilewise.targets.deployment import deploy
from tilewise.targets.limits import Argument
from tools.measure_targets import op_findings, toml_tables
from tools.op_probes import OP_PROBES, Probe
from tools.pattern_probes import PATTERN_PROBES


def test_every_probe_is_a_valid_model_of_its_op():
    for probe in (*OP_PROBES, *(built for _, built in PATTERN_PROBES)):
        model, sample = probe.build()
        onnx.checker.check_model(model, full_check=True)
        assert [value.name for value in model.graph.input] == list(sample)
        assert probe not in OP_PROBES or probe.op in {node.op_type for node in model.graph.node}


def test_measurements_read_back_as_they_were_made(tmp_path):
    probes = [
        Probe("Pow", ""),
        Probe("Pow", "", {"Y": "2"}),
        Probe("Where", ""),
        Probe("Where", ""),
    ]
    seen = {"int8": ["cpu", "npu", "npu", "cpu"], "float16": ["npu", "npu", "npu", "npu"]}
    findings = {dtype: op_findings(zip(probes, seen[dtype], strict=True)) for dtype in seen}
    path = tmp_path / "chip.toml"
    path.write_text("format = 1\n" + toml_tables("ops", findings, [(), (("Y", "2"),)]))

    def statuses(dtype):
        judge = deploy(path, quantize=dtype).judge
        powers = [judge("Pow", {"Y": Argument((exponent,))}).status for exponent in (5, 2)]
        return [*powers, judge("Where").status]

    assert statuses("int8") == ["cpu", "npu", "unknown"]
    assert statuses("float16") == ["npu", "npu", "npu"]
