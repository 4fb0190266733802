import pytest

from tilewise._errors import BadValueError
from tilewise._files import atomic_output, check_output, read_text, write_file


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "out"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_output(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_writing_keeps_a_link_and_the_files_mode(tmp_path):
    path, link = tmp_path / "out", tmp_path / "link"
    path.touch(mode=0o600)
    link.symlink_to(path)
    write_file(link, "né")
    assert link.is_symlink()
    assert path.read_bytes() == "né".encode()
    assert path.stat().st_mode & 0o777 == 0o600


def test_missing_folders_are_made_and_impossible_ones_reported(tmp_path):
    write_file(tmp_path / "a" / "b", b"1")
    assert (tmp_path / "a" / "b").read_bytes() == b"1"
    with pytest.raises(BadValueError, match="Can't write"):
        write_file(tmp_path / "a" / "b" / "c", b"1")


def test_an_output_may_be_neither_a_folder_nor_an_input(tmp_path):
    (tmp_path / "in").touch()
    (tmp_path / "alias").symlink_to(tmp_path / "in")
    with pytest.raises(BadValueError, match="also an input"):
        check_output(tmp_path / "alias", None, tmp_path / "in")
    with pytest.raises(BadValueError, match="is a folder"):
        check_output(tmp_path)


def test_text_is_utf8_with_or_without_a_mark(tmp_path):
    (tmp_path / "t").write_bytes("é\r\n".encode("utf-8-sig"))
    assert read_text(tmp_path / "t", "list") == "é\n"
    (tmp_path / "t").write_bytes("é".encode("utf-16"))
    with pytest.raises(BadValueError, match="Save it as UTF-8"):
        read_text(tmp_path / "t", "list")
