"""A served model with no front end before it."""

import logging
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager

from trtserve.client.messages import infer_request, infer_result
from trtserve.protocol.large_messages import ParsedRequest
from trtserve.protocol.messages import inference
from trtserve.server.api.decoding import decode_request
from trtserve.server.api.responders import UnaryResponder
from trtserve.server.control.model_host import ModelHost
from trtserve.server.options import ServerOptions
from trtserve.server.repository.layout import Source
from trtserve.server.repository.load_spec import make_load_spec
from trtserve.server.scheduling.base import InferenceRequest, RequestTraits


class LocalCall:
    may_run_models = True

    def __init__(self):
        self.cancelled, self.deferred = False, []

    def watch(self):
        pass

    def defer(self, work):
        self.deferred.append(work)


@contextmanager
def occupied(model):
    """Hold one of a served model's contexts, so that what is waiting is known exactly."""
    entered, release = threading.Event(), threading.Event()
    traits = RequestTraits(task=lambda *_: (entered.set(), release.wait(60)))
    model._scheduler.submit(InferenceRequest({}, traits, LocalCall(), 0), lambda *_: None)
    assert entered.wait(30)
    try:
        yield
    finally:
        release.set()


class Served:
    def __init__(self, folder, **options):
        self.model_host = ModelHost(ServerOptions(**{"contexts": 1} | options), None)
        self.model_host.prepare(make_load_spec("m", Source(folder, True)))
        self.model_host.commit("m")
        self.model = self.model_host.registry.get("m", "")
        self.answered = []  # The futures, as they were completed.

    def send(self, call=None, parameters=None, **inputs):
        future, request = Future(), infer_request("m", inputs, None, False)
        for name, value in (parameters or {}).items():
            setattr(request.parameters[name], "bool_param" if isinstance(value, bool) else "uint64_param", value)

        def done(outcome):
            self.answered.append(future)
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(infer_result(inference.ModelInferResponse.FromString(bytes(outcome))))

        parsed = ParsedRequest(request, request.raw_input_contents)
        spec, arrays = decode_request(self.model, parsed, self.model_host.server_context)
        UnaryResponder(spec, b"", time.perf_counter_ns(), call or LocalCall(), done).submit(arrays)
        return future

    def busy(self):
        return occupied(self.model)

    def runs(self):
        return dict(self.model.statistics.counts().runs_by_rows)


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]
