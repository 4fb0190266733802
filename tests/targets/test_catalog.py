import onnx
import pytest

from tilewise._errors import BadTypeError, BadValueError
from tilewise.npu.check.arguments import DERIVED
from tilewise.npu.patterns.spellings import TREES
from tilewise.targets.catalog import load_target, target_names
from tilewise.targets.deployment import deploy
from tilewise.targets.target import PATTERNS

ROCKCHIPS = "rk3588 rk3588s rk3576 rk3568 rk3566 rk3562 rv1126b rv1106 rv1103".split()  # noqa: SIM905
HEXAGONS = ["qnn-htp", *(f"qnn-htp-v{number}" for number in (68, 69, 73, 75, 81))]
NPUS = ["ax620e", "ax650", "ax615", "ax637", "ax8860", "m57", *ROCKCHIPS, *HEXAGONS]
AXERA_OWN_OPS = {"Silu", "InverseSigmoid", "SpatialTransformer", "Bevpool"}


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("AX620E", "ax620e"),
        ("ax630c", "ax620e"),
        ("M76H", "ax650"),
        ("AX620L", "ax615"),
        ("QNN_HTP", "qnn-htp"),
        ("qcs6490", "qnn-htp-v68"),
    ],
)
def test_names_and_parts_in_any_case(typed, name):
    assert load_target(typed).name == name


def test_each_file_is_named_after_its_target():
    assert {*NPUS, "cpu", "cuda", "aarch64"} <= set(target_names())
    assert [load_target(name).name for name in target_names()] == target_names()


@pytest.mark.parametrize(("typed", "nearest"), [("ax620", "ax620e"), ("rk3858", "rk3588")])
def test_an_unknown_target_gets_the_nearest(typed, nearest):
    with pytest.raises(BadValueError, match=f"Did you mean {nearest}"):
        load_target(typed)


def test_bad_options():
    with pytest.raises(BadValueError, match="does not exist"):
        load_target("nowhere.toml")
    with pytest.raises(BadTypeError):
        load_target(3)
    with pytest.raises(BadValueError, match="rv1106 cannot quantize to float16"):
        deploy("rv1106", quantize="float16")
    with pytest.raises(BadValueError, match="not a toolchain version"):
        deploy("ax650", toolchain="newest")


@pytest.mark.parametrize("name", NPUS)
def test_every_fact_has_a_source_and_names_what_onnx_has(name):
    target = load_target(name)
    for fact in (fact for facts in target.ops.values() for fact in facts):
        assert fact.source in target.sources
        if fact.op not in AXERA_OWN_OPS:
            schema = onnx.defs.get_schema(fact.op)
            known = {*schema.attributes, *(formal.name for formal in schema.inputs), "data_1"}
            known |= {f"has_{formal.name}" for formal in schema.inputs}
            known |= {"data_0", "new_batch", "padded", *DERIVED}
            assert {limit.name for limit in (*fact.limits, *fact.when)} <= known
    for fact in (fact for facts in target.patterns.values() for fact in facts):
        assert fact.source in target.sources


@pytest.mark.parametrize("name", ROCKCHIPS)
def test_each_rockchip_is_built_for_itself(name):
    target = load_target(name.upper())
    assert target.toolchain.platform == name.removesuffix("s")
    assert ("float16" in target.schemes) == (name not in ("rv1103", "rv1106"))
    assert [deploy(name).judge(op).status for op in ("Conv", "Tan")] == ["npu", "unsupported"]


def test_each_hexagon_is_built_for_a_chip_of_its_own():
    targets = [load_target(name) for name in HEXAGONS]
    assert [target.toolchain.platform for target in targets] == ["69", "35", "36", "43", "57", "87"]
    assert [target.name for target in targets if "float16" not in target.schemes] == ["qnn-htp-v68"]


@pytest.mark.parametrize("name", ["qnn-htp", "qnn-htp-v73"])
def test_what_a_hexagon_builds_in_float16(name):
    ops = ("Gelu", "Elu", "Atan", "Round", "Gather", "Where", "CumSum", "InstanceNormalization")
    assert [op for op in ops if not deploy(name, quantize="float16").runs(op)] == []


def test_every_pattern_that_a_file_may_name_can_be_matched():
    assert set(PATTERNS) == TREES.keys()


@pytest.mark.parametrize(
    ("target", "options", "op", "status"),
    [
        ("ax620e", {"toolchain": "3.3"}, "Sin", "broken"),
        ("ax620e", {"toolchain": "3.4"}, "Sin", "npu"),
        ("ax620e", {}, "Sin", "npu"),
        ("ax620e", {}, "Cos", "unsupported"),
        ("ax650", {"toolchain": "3.3"}, "Sin", "npu"),
        ("ax650", {"toolchain": "6.0"}, "Squeeze", "broken"),
        ("ax650", {}, "TopK", "npu"),
        ("rk3588", {}, "Sqrt", "cpu"),
        ("rk3588", {"quantize": "float16"}, "Sqrt", "npu"),
        ("rv1106", {}, "Atan", "unsupported"),
        ("rv1106", {}, "STFT", "unsupported"),
        ("rv1106", {}, "Det", "unknown"),
        ("qnn-htp", {}, "Erf", "unsupported"),
        ("qnn-htp", {}, "Gelu", "npu"),
    ],
)
def test_known_facts(target, options, op, status):
    assert deploy(target, **options).judge(op).status == status


def test_a_path_under_an_unknown_users_home_is_a_missing_file():
    with pytest.raises(ValueError, match="chip"):
        load_target("~no-such-user/chip.toml")
