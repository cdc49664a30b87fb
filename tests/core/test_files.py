import pytest

from trtserve import InputError
from trtserve.core.files import atomic_write


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    path = tmp_path / "model.engine"
    path.write_bytes(b"old")
    with pytest.raises(InputError, match="No space"), atomic_write(path) as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "latest").symlink_to("v1")
    with atomic_write(tmp_path / "latest") as file:
        file.write(b"new")
    assert (tmp_path / "latest").is_symlink()
    assert (tmp_path / "v1").read_bytes() == b"new"
