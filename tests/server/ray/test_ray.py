import sys
from pathlib import Path

import pytest

from tests.namespace import isolated


@pytest.mark.slow
def test_on_real_ray_in_a_network_of_only_loopback(capsys):
    pytest.importorskip("ray", reason="the extra `ray` is not installed")
    inner = Path(__file__).with_name("inside_namespace.py")
    output = isolated(sys.executable, "-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", inner)
    with capsys.disabled():
        print(*(line for line in output.splitlines() if "Killed under load" in line), file=sys.stderr)
