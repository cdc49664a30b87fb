"""Expected failures. Each message names the cause and the remedy."""


class TrtserveError(Exception):
    """The base of every expected failure."""


class ModelError(TrtserveError):
    """A model cannot be imported or built."""


class EngineError(TrtserveError):
    """An engine file is damaged, foreign, or made for another machine."""


class InputError(TrtserveError):
    """An option, a file or a tensor is not what was expected."""


class BudgetError(TrtserveError):
    """A build cannot meet its error budget."""


class UnavailableError(TrtserveError):
    """A backend, a device or a port cannot be had."""


class ExecutionError(TrtserveError):
    """The backend failed while it ran the model, through no fault of the inputs."""


class OutOfMemoryError(ExecutionError):
    """A GPU, or the machine, has no room for a run. It goes on working."""


class DeviceLostError(ExecutionError):
    """A GPU is of no more use to this process."""


class BlockedError(ModelError):
    """TensorRT cannot take a model as it is."""


class NoInt8Error(ModelError):
    """INT8 was asked for, and no node of the model can have it."""


class MismatchError(EngineError):
    """An engine was built for another TensorRT or another GPU, and a rebuild would cure that."""


class ServerError(TrtserveError):
    """A call to a server failed. `status` is the name of the gRPC status code, such as "NOT_FOUND"."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(status, message)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[1])
