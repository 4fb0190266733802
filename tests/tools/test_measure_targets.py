import onnx

from tilewise.onnx import check
from tilewise.targets.deployment import deploy
from tilewise.targets.limits import Argument
from tools.measure_targets import (
    ORDER,
    differences,
    foretold,
    op_findings,
    toml_tables,
    with_variants,
)
from tools.op_probes import OP_PROBES, Probe
from tools.pattern_probes import PATTERN_PROBES
from tools.variant_probes import ATTRIBUTES, RANKS, SIZES


def test_every_probe_is_a_valid_model_of_its_op():
    for probe in (*OP_PROBES, *(built for _, built in PATTERN_PROBES)):
        model, sample = probe.build()
        onnx.checker.check_model(model, full_check=True)
        assert [value.name for value in model.graph.input] == list(sample)
        assert probe not in OP_PROBES or probe.op in {node.op_type for node in model.graph.node}


def test_every_variant_is_a_valid_model_that_its_condition_covers():
    for probe in (*ATTRIBUTES, *SIZES, *RANKS):
        onnx.checker.check_model(probe.build()[0], full_check=True)
        general = op_findings([(Probe(probe.op, ""), "npu")])
        assert foretold(general, probe) == "npu"
        assert foretold(with_variants(general, [(probe, "cpu")]), probe) == "cpu", probe


def test_a_variant_is_recorded_only_where_the_facts_before_it_are_wrong():
    five, six = (probe for probe in RANKS if probe.op == "Relu")
    general = op_findings([(Probe("Relu", ""), "npu")])
    for seen, ranks in {("npu", "npu"): [], ("npu", "cpu"): [six], ("cpu", "cpu"): [five]}.items():
        added = with_variants(general, zip((five, six), seen, strict=True))[1:]
        assert [dict(finding.when) for finding in added] == [probe.when for probe in ranks]


def test_the_differences_hide_what_a_file_inherits(tmp_path):
    five = next(probe for probe in RANKS if probe.op == "Relu")
    own = op_findings([(Probe("Relu", ""), "npu"), (Probe("Sin", ""), "cpu")])
    inherited = with_variants(own, [(five, "cpu")])
    changes = differences(own, inherited)
    assert [finding.op for finding in changes] == ["Relu"]
    (tmp_path / "old.toml").write_text("format = 1" + toml_tables("ops", {"": inherited}, ORDER))
    head = 'format = 1\nlike = "old.toml"'
    (tmp_path / "new.toml").write_text(head + toml_tables("ops", {"": changes}, ORDER))
    reports = [check(five.build()[0], target=tmp_path / f"{age}.toml") for age in ("old", "new")]
    assert [report.ok for report in reports] == [False, True]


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
