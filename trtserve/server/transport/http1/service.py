"""The connections of one HTTP port."""

from concurrent.futures import ThreadPoolExecutor

from trtserve.server.api.rest.exchange import Router
from trtserve.server.transport.dispatcher import Dispatcher
from trtserve.server.transport.http1.connection import Connection
from trtserve.server.transport.limits import Limits
from trtserve.server.transport.origins import OriginPolicy


class Http1Service:
    def __init__(
        self, router: Router, policy: OriginPolicy, limits: Limits, dispatcher: Dispatcher, *, may_run_models: bool
    ) -> None:
        self.router, self.limits, self.dispatcher, self.may_run_models = router, limits, dispatcher, may_run_models
        self.policy = policy
        self.connections: dict[Connection, None] = {}
        self.held = 0  # The bytes of the bodies that are not answered yet.
        self.stopping = False
        self.inflater = ThreadPoolExecutor(1, "trtserve-inflate")

    def connect(self) -> Connection:
        return Connection(self)

    def sweep(self, now: float) -> None:
        for connection in list(self.connections):
            connection.check(now)

    def drain(self) -> None:
        self.stopping = True

    def close(self) -> None:
        self.inflater.shutdown(wait=False, cancel_futures=True)
