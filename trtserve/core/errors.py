"""The exceptions for expected failures. Each message names the cause and the remedy."""


class TrtserveError(Exception):
    """The base class of the errors that trtserve raises.

    Example:
        try:
            trtserve.Engine.load("missing.engine")
        except trtserve.TrtserveError as error:
            print(error)
    """


class ModelError(TrtserveError):
    """A model cannot be imported or built.

    Example:
        try:
            trtserve.Network.load("labels.csv")
        except trtserve.ModelError as error:
            print(error)
    """


class EngineError(TrtserveError):
    """A file is not an engine, is damaged, or was built for another machine.

    Example:
        try:
            engine = trtserve.Engine.load("model.onnx")
        except trtserve.EngineError as error:
            print(error)
    """


class InputError(TrtserveError):
    """An option, a data file or an input tensor is invalid.

    Example:
        try:
            trtserve.Engine.load("model.engine").create_context().run({"input": x.astype("float64")})
        except trtserve.InputError as error:
            print(error)
    """


class BudgetError(TrtserveError):
    """A build cannot meet its accuracy budget (`max_error` or `min_agreement`), or its engine gives wrong results.

    Example:
        config = trtserve.BuilderConfig(int8=True, calib=samples, max_error=0.05)
        try:
            engine = trtserve.Builder().build(trtserve.Network.load("model.onnx"), config)
        except trtserve.BudgetError as error:
            print(error)
    """


class UnavailableError(TrtserveError):
    """A backend, a device or a port is not available.

    Example:
        try:
            trtserve.Builder().build(trtserve.Network.load("model.onnx"), trtserve.BuilderConfig(backend="tensorrt"))
        except trtserve.UnavailableError as error:
            print(error)
    """


class ExecutionError(TrtserveError):
    """The backend failed during inference on valid inputs, for example by running out of memory.

    Example:
        try:
            outputs = trtserve.Engine.load("model.engine").create_context().run({"input": x})
        except trtserve.ExecutionError as error:
            print(error)
    """


class OutOfMemoryError(ExecutionError):
    """The GPU or the host ran out of memory during a run. Later runs may succeed."""


class DeviceLostError(ExecutionError):
    """A fatal CUDA error left the GPU unusable until the process restarts."""


class UnsupportedModelError(ModelError):
    """The model uses something that TensorRT does not support."""


class NothingToQuantizeError(ModelError):
    """A quantized precision was requested, but no node of the model can have it."""

    def __init__(self, message: str, precision: str = "int8") -> None:
        super().__init__(message)
        self.precision = precision


class MismatchError(EngineError):
    """An engine was built for another TensorRT version or another GPU, and needs a rebuild."""


class ServerError(TrtserveError):
    """A call to a server failed. `status` is the name of the gRPC status code, such as "NOT_FOUND".

    Example:
        with trtserve.Client("localhost:8001") as client:
            try:
                client.infer("missing", {"input": x})
            except trtserve.ServerError as error:
                print(error.status, error)
    """

    def __init__(self, status: str, message: str) -> None:
        super().__init__(status, message)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[1])
