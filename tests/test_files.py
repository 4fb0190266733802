import signal
import subprocess
import sys

import pytest

from tilewise._errors import BadValueError
from tilewise._files import atomic_output, read_text, write_file, write_files


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "out"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_output(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")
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


def test_no_file_is_replaced_unless_all_can_be_written(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(BadValueError, match="is a folder"):
        write_files({tmp_path / "a": "new", tmp_path / "more" / "b": "new", tmp_path: "new"})
    assert [it.read_text() for it in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without a signal")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_during_a_write_leaves_nothing(tmp_path, name):
    code = f"""if True:
        import signal
        from tilewise._files import atomic_output
        signal.signal(signal.{name}, signal.SIG_DFL)
        with atomic_output("new/out") as scratch:
            scratch.write_text("half")
            signal.raise_signal(signal.{name})
    """
    ended = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert (ended.returncode, ended.stderr) == (-getattr(signal, name), b"")
    assert not list(tmp_path.iterdir())


def test_text_is_utf8_with_or_without_a_mark(tmp_path):
    (tmp_path / "t").write_bytes("é\r\n".encode("utf-8-sig"))
    assert read_text(tmp_path / "t", "list") == "é\n"
    (tmp_path / "t").write_bytes("é".encode("utf-16"))
    with pytest.raises(BadValueError, match="Save it as UTF-8"):
        read_text(tmp_path / "t", "list")
