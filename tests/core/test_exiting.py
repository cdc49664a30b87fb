"""Temporary folders end with their owner or their process."""

import os
import subprocess
import sys

from trtserve.core.exiting import temporary_folder


class Owner:
    pass


def test_a_folder_is_removed_with_its_owner():
    owner = Owner()
    (folder := temporary_folder(owner, "trtserve-test-")).joinpath("file").touch()
    del owner
    assert not folder.exists()


def test_an_immediate_exit_removes_the_folders(tmp_path):
    program = "from trtserve.core.exiting import *; print(temporary_folder(exit_now, 'a-'), flush=True); exit_now(3)"
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    ended = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.startswith(str(tmp_path)), [*tmp_path.glob("a-*")]) == (3, True, [])
