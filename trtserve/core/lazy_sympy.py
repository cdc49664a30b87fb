"""Defer onnx-ir's import of SymPy, which trtserve never uses and which doubles its import time."""

import importlib
import sys
from types import ModuleType
from typing import Any

_REFERENCED_AT_IMPORT = ("Max", "Min", "Mod", "floor", "sqrt")  # onnx-ir stores these in a table when it is imported.


class _LazyModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _REFERENCED_AT_IMPORT:
            return lambda *arguments, **keywords: getattr(self._real(), name)(*arguments, **keywords)
        if name == "__file__":  # Tools that scan sys.modules read this, and must not trigger the import.
            raise AttributeError(name)
        return getattr(self._real(), name)

    def _real(self) -> ModuleType:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return importlib.import_module(self.__name__)


def defer_sympy() -> None:
    """Import SymPy on first use. This patches sys.modules, so only the CLI and the build worker may call it."""
    sys.modules.setdefault("sympy", _LazyModule("sympy"))
