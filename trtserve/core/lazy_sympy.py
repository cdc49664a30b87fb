"""onnx-ir imports SymPy, which takes as long as all our other imports, for arithmetic that we never ask of it."""

import importlib
import sys
from types import ModuleType
from typing import Any

_NOTED_AT_IMPORT = ("Max", "Min", "Mod", "floor", "sqrt")  # onnx-ir only puts these in a table, to call them later.


class _Deferred(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _NOTED_AT_IMPORT:
            return lambda *arguments, **keywords: getattr(self._real(), name)(*arguments, **keywords)
        if name == "__file__":  # Whatever looks through all modules asks for it.
            raise AttributeError(name)
        return getattr(self._real(), name)

    def _real(self) -> ModuleType:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return importlib.import_module(self.__name__)


def defer_sympy() -> None:
    """Import it on first use. Only for a process that is ours alone."""
    sys.modules.setdefault("sympy", _Deferred("sympy"))
