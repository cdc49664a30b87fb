"""The router of the metrics port, which serves only /metrics."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from itertools import chain

from trtserve.core.errors import ServerError
from trtserve.protocol.calls import Call
from trtserve.server.api.administration import finish_with
from trtserve.server.api.rest.exchange import Endpoint, Headers, HttpError, Reply
from trtserve.server.metrics import prometheus
from trtserve.server.metrics.statistics import Reports


class Scrapes:
    def __init__(
        self, reports: Callable[[], Future[Reports]], gauges: Callable[[], Iterable[prometheus.Sample]]
    ) -> None:
        self._reports, self._gauges = reports, gauges

    def __call__(self, method: bytes, path: bytes, headers: Headers) -> Endpoint:
        if path.partition(b"?")[0] not in (b"/metrics", b"/metrics/"):
            raise ServerError("NOT_FOUND", "this port has only /metrics")
        if method != b"GET":
            raise HttpError(405, f"/metrics takes GET, not {method.decode()}")
        return self._scrape

    def _scrape(self, headers: Headers, body: bytes, call: Call) -> None:
        finish_with(call, self._reports(), self._reply)

    def _reply(self, reports: Reports) -> Reply:
        text = prometheus.exposition(chain(prometheus.model_samples(reports), self._gauges()))
        return Reply([text], b"content-type: %b\r\n" % prometheus.CONTENT_TYPE)
