"""The service of an HTTP port, which makes its connections."""

from trtserve.server.api.rest.exchange import Router
from trtserve.server.transport.dispatcher import Dispatcher
from trtserve.server.transport.http1.connection import Http1Connection
from trtserve.server.transport.limits import TransportLimits
from trtserve.server.transport.origins import OriginPolicy
from trtserve.server.transport.service import Service


class Http1Service(Service):
    def __init__(
        self,
        router: Router,
        policy: OriginPolicy,
        limits: TransportLimits,
        dispatcher: Dispatcher,
        *,
        may_run_models: bool,
    ) -> None:
        super().__init__(policy, limits, dispatcher, decompressors=1)
        self._router, self._may_run_models = router, may_run_models

    def connect(self) -> Http1Connection:
        return Http1Connection(self, self._router, self._may_run_models)
