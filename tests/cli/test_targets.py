import pytest

from tests.helpers import cli
from tilewise.targets.catalog import target_names


def test_the_list_has_every_target():
    assert [entry["name"] for entry in cli("targets", "--json").json["targets"]] == target_names()
    assert [line.split()[0] for line in cli("targets").stdout.splitlines()[2:]] == target_names()


@pytest.mark.parametrize("name", ["cpu", "ascend-a2", "rv1106"])
def test_each_kind_of_target_can_be_shown(name):
    assert cli("targets", name).stdout.startswith(f"{name}: ")
    assert cli("targets", name, "--json").json["name"] == name


def test_one_target_shows_its_facts_and_their_sources():
    text = " ".join(cli("targets", "AX630C").stdout.split())
    for fact in (
        "Sin broken before 3.4",
        "720,640",
        "axis is -1",
        "pulsar2-docs#9",
        "opset: 11",
    ):
        assert fact in text


def test_a_broken_file_is_bad_input(tmp_path):
    (tmp_path / "chip.toml").write_text("format = 9")
    assert cli("targets", tmp_path / "chip.toml").status == 2
