import os
from contextlib import closing

import psutil
import pytest

from tests.core import children
from tests.support import wait_until
from trtserve.core.option_names import as_flag, as_keyword, using_spelling
from trtserve.core.subprocesses import ChildProcess


@pytest.mark.parametrize(("spelling", "expected"), [(as_keyword, "int8=True"), (as_flag, "--int8")])
def test_a_noisy_child_exchanges_messages(tmp_path, monkeypatch, spelling, expected):
    (tmp_path / "sitecustomize.py").write_text("print('from a hook', end='', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with using_spelling(spelling), closing(ChildProcess(children.echo, 3, capture=True)) as child:
        assert child.receive(60) == expected
        with pytest.raises(TimeoutError):
            child.receive(0)
        child.send(large := os.urandom(1 << 20))
        assert child.receive(60) == large
        for _ in range(2):
            with pytest.raises(EOFError):
                child.receive(60)
        child.send("dropped")
        assert (child.describe_exit(), child.output()) == ("ended with status 3", "native output")


def test_a_busy_child_ends_with_its_parent():
    def has_ended():
        try:
            return grandchild.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with closing(ChildProcess(children.start_a_child)) as child:
        grandchild = psutil.Process(child.receive(60))
        assert not has_ended()
    assert wait_until(has_ended)
