import os
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from trtserve import InputError
from trtserve.core import files
from trtserve.core.files import atomic_write, real_path
from trtserve.exporters.folder import atomic_folder, check_empty

ACL = "system.posix_acl_access"
INTERRUPTED = """
import signal, sys
from pathlib import Path
from trtserve.core import files
from trtserve.exporters.folder import atomic_folder

way, path, number = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
signal.signal(signal.SIGHUP, signal.SIG_DFL)
if way == "named":
    files._open_unnamed = lambda *_: None
with (atomic_folder if way == "folder" else files.atomic_write)(path) as opened:
    (opened / "file").write_bytes(b"half") if way == "folder" else opened.write(b"half")
    signal.raise_signal(number)
"""


@pytest.fixture(params=["unnamed", "named"])
def either_way(request, monkeypatch):
    """Not every file system has files without a name."""
    if request.param == "named":
        monkeypatch.setattr(files, "_open_unnamed", lambda *_: None)


def rewrite(path):
    with atomic_write(path) as file:
        file.write(b"new")
    assert path.read_bytes() == b"new"
    return path.stat()


def interrupt(way, path, number):
    assert subprocess.run([sys.executable, "-c", INTERRUPTED, way, path, str(int(number))]).returncode == -number


@pytest.mark.usefixtures("either_way")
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


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o775], ids=oct)
def test_a_file_keeps_its_mode_also_while_it_is_written(tmp_path, mode):
    (path := tmp_path / "file").touch()
    assert rewrite(tmp_path / "new").st_mode == path.stat().st_mode
    path.chmod(mode)
    with atomic_write(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == mode
    assert path.stat().st_mode & 0o777 == mode


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_keeps_its_owner_or_else_grants_no_other_group_more(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    (path := tmp_path / "file").touch()
    path.chmod(0o664)
    os.chown(path, 1234, 5678)
    found = rewrite(path)
    assert (found.st_uid, found.st_gid, found.st_mode & 0o777) == (1234, 5678, 0o664)
    monkeypatch.setattr(os, "fchown", refuse)
    assert rewrite(path).st_mode & 0o777 == 0o644


def test_a_file_keeps_its_acl_and_takes_none_from_its_folder(tmp_path):
    anyone = 2**32 - 1
    entries = (1, 6, anyone), (2, 4, os.getuid()), (4, 0, anyone), (16, 4, anyone), (32, 0, anyone)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *each) for each in entries)
    shared, plain = tmp_path / "shared", tmp_path / "plain"
    for path in (shared, plain):
        path.touch()
    try:
        os.setxattr(shared, ACL, acl)
    except (OSError, AttributeError):
        pytest.skip("this file system has no ACLs")
    rewrite(shared)
    os.setxattr(tmp_path, "system.posix_acl_default", acl)
    rewrite(plain)
    assert (os.getxattr(shared, ACL), ACL in os.listxattr(plain)) == (acl, False)


@pytest.mark.parametrize(
    ("way", "number"), [("unnamed", signal.SIGKILL), ("named", signal.SIGTERM), ("named", signal.SIGHUP)]
)
def test_a_signal_during_a_write_leaves_only_the_old_file(tmp_path, way, number):
    (path := tmp_path / "file").write_bytes(b"old")
    interrupt(way, path, number)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.parametrize(("name", "number"), [("new", signal.SIGTERM), (".", signal.SIGHUP)])
def test_a_signal_during_an_export_leaves_nothing(tmp_path, name, number):
    interrupt("folder", tmp_path / name, number)
    assert list(tmp_path.iterdir()) == []


def test_an_export_removes_what_a_killed_one_left_and_spares_a_running_one(tmp_path):
    interrupt("folder", tmp_path, signal.SIGKILL)
    check_empty(tmp_path)
    with atomic_folder(tmp_path) as first, atomic_folder(tmp_path) as second:
        (first / "a").touch()
        (second / "b").touch()
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a", "b"]


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_a_real_path_follows_every_link_but_those_into_a_process(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "proc/1").mkdir(parents=True)
    links = {"deep": "a/b", "a/up": "..", "whole": tmp_path / "deep", "proc/1/root": "/", "loop": "loop"}
    for name, target in (links | {"inside": "/proc/self/root"}).items():
        (tmp_path / name).symlink_to(target)
    for name in ("deep/../new", "a/up/whole/x", "absent/../deep", "proc/1/root/etc"):
        assert real_path(tmp_path / name) == Path(os.path.realpath(tmp_path / name))
    assert real_path(tmp_path / "inside/absent") == Path(f"/proc/{os.getpid()}/root/absent")
    with pytest.raises(InputError, match="check them for a loop"):
        real_path(tmp_path / "loop")
