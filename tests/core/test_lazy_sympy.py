import subprocess
import sys

import pytest

from tests.support import RELU, save

PROGRAM = """
import sys
from trtserve.core.lazy_sympy import defer_sympy
defer_sympy()
import onnx_ir, trtserve
trtserve.Builder().build(trtserve.Network.from_onnx(sys.argv[1]))
assert "sympy.core" not in sys.modules
assert onnx_ir.SymbolicDim("max(a, 2) + 1").evaluate({"a": 5}) == 6
"""


@pytest.mark.slow
def test_a_build_needs_no_sympy_and_onnx_ir_still_gets_it(tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM, save(tmp_path / "m.onnx", RELU)], check=True)
