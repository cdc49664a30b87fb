"""The classes that applications derive from. What their methods raise never reaches the caller."""

import sys

from .enums import make_enum

FAILED = object()


def call_back(library, target, method, *arguments):
    try:
        return getattr(target, method)(*arguments)
    except BaseException as error:  # KeyboardInterrupt too.
        print(f"[ERROR] Exception caught in {method}(): {error!r}", file=sys.stderr)
        library.hooks.swallowed.append(error.with_traceback(None))
        return FAILED


class _MustInitialize(type):
    def __call__(cls, *arguments, **keywords):
        made = super().__call__(*arguments, **keywords)
        if not getattr(made, "_base_initialized", False):
            raise TypeError(f"{cls.__mro__[-3].__name__}.__init__() must be called when overriding __init__")
        return made


class _Callback(metaclass=_MustInitialize):
    def __init__(self):
        self._base_initialized = True


def make_classes(library):
    severity = make_enum("Severity", {"INTERNAL_ERROR": 0, "ERROR": 1, "WARNING": 2, "INFO": 3, "VERBOSE": 4})
    names = ["IProfiler", "IOutputAllocator", *(["IProgressMonitor"] if library.version != "8.6" else [])]
    classes = {name: _MustInitialize(name, (_Callback,), {}) for name in names}
    classes["ILogger"] = _MustInitialize("ILogger", (_Callback,), {"Severity": severity, **severity.__members__})

    class Logger(classes["ILogger"]):
        def __init__(self, min_severity=severity.WARNING):
            super().__init__()
            self._least = int(min_severity)

        def log(self, severity, msg):
            if int(severity) <= self._least:
                print(f"[TRT] [{severity.name[0]}] {msg}", file=sys.stderr)

    return classes | {"Logger": Logger}
