"""Run all the requests of a sequence in one worker, whichever connections they arrive on.

Every worker computes the same owner from the sequence's id, by rendezvous hashing, so the end of a worker moves only
its own sequences. A worker that joins would take over open ones. So the supervisor has all workers `pause`, collects
their open sequences, and names those in `resume`, as exceptions that stay where they are.
"""

import asyncio
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from hashlib import blake2s

from trtserve.core.tensors import Arrays
from trtserve.protocol.status import overflow
from trtserve.server.metrics.statistics import REJECTED
from trtserve.server.models.base import ForwardingResponder, ReplyParameters, Responder, ServerContext, Timing
from trtserve.server.models.base_model import BaseModel
from trtserve.server.scheduling.base import InferenceRequest, RequestParameters
from trtserve.server.scheduling.sequence_config import MAX_ID_LENGTH
from trtserve.server.transport.dispatcher import Dispatcher
from trtserve.server.workers.owned_sequences import OwnedSequences, PortableRequest
from trtserve.server.workers.peer import Peer

Owners = dict[int | str, int]  # A worker's serial number, by sequence id.
_HELD = 0  # In place of an owner, while the router is paused.
_MAX_NOTICES = 1 << 18
_FULL = "the queue to the worker that holds the sequence is full, with {}"


def owner_by_hash(sequence: int | str, workers: Collection[int]) -> int:
    name = ascii(sequence).encode()[:MAX_ID_LENGTH]
    return max(workers, key=lambda worker: blake2s(b"%d %b" % (worker, name)).digest())


class SequenceRouter:
    """It is thread-safe. Its links have an event loop of their own, which outlives those of the front ends."""

    def __init__(self, serial: int, server: ServerContext) -> None:
        """`serial` names this worker among all that the server has ever started."""
        import uvloop

        self.is_stopping = False
        self._serial, self._server, self._dispatcher = serial, server, Dispatcher(uvloop.new_event_loop())
        self._owned, self._changed = OwnedSequences(server), threading.Condition()
        self._peers: dict[int, Peer] = {}
        self._members: set[int] = set()
        self._exceptions: Owners = {}
        self._in_progress: dict[_Routed, int] = {}  # The owner of each request.
        self._counts, self._bytes = Counter[int](), Counter[int]()  # Of those requests, by owner.
        self._notices: set[int] = set()  # The keys of those on their way, so that none is sent twice in a row.
        self._is_paused = True
        self._held: deque[tuple[PortableRequest, _Routed]] = deque()
        threading.Thread(target=self._run, name="trtserve-peers", daemon=True).start()

    def connect(self, serial: int, link: socket.socket) -> None:
        loop, peer = self._dispatcher.loop, Peer(self._dispatcher, self._owned, partial(self._on_change, serial))
        asyncio.run_coroutine_threadsafe(loop.connect_accepted_socket(lambda: peer, link), loop).result()
        with self._changed:
            if not peer.has_ended:
                self._peers[serial] = peer

    def pause(self) -> Owners:
        """Hold new requests until `resume`. Return the owners of the sequences that have a request in progress."""
        with self._changed:
            self._is_paused = True
            return {routed.sequence: owner for routed, owner in self._in_progress.items() if owner != _HELD}

    def resume(self, members: Collection[int], owners: Owners) -> None:
        exceptions = {each: owner for each, owner in owners.items() if owner != owner_by_hash(each, members)}
        with self._changed:
            self._members, self._exceptions = {self._serial, *self._peers} & {*members}, exceptions
        while True:  # New requests keep joining the held ones, so that none overtakes them.
            with self._changed:
                if not self._held:
                    self._is_paused = False
                    return
                request, routed = self._held.popleft()
                self._forget(routed)
                self._place(routed, self._owner(routed.sequence))
            if routed.peer is None:
                self._owned.run(request, routed)
            else:
                self._dispatcher.post(partial(routed.peer.forward, request, routed))

    def awaited_workers(self) -> list[int]:
        """The other workers that hold a request of this one."""
        with self._changed:
            return [serial for serial in self._peers if self._counts[serial]]

    def wait_for_peers(self, deadline: float) -> None:
        """At shutdown, once this worker's clients are answered: wait until those of the others are too."""
        self._wait_for_each(Peer.say_done, lambda peer: peer.is_done, deadline)

    def close(self, deadline: float) -> None:
        """Send the last replies."""
        self._wait_for_each(Peer.close, lambda peer: peer.has_ended, deadline)

    def submit(self, model: BaseModel, request: InferenceRequest, responder: Responder) -> None:
        """As `Model.submit`, for a request that has a sequence id."""
        request.caller.watch()
        portable, sequence = PortableRequest.of(model, request), request.traits.parameters.sequence_id
        routed, options = _Routed(responder, sequence, request.traits.size, self._forget), self._server.options
        with self._changed:
            owner = _HELD if self._is_paused else self._owner(sequence)
            load = self._counts[owner], self._bytes[owner], routed.size
            is_here = owner == self._serial
            error = None if is_here else overflow(_FULL, *load, options.max_queue_requests, options.max_queue_bytes)
            if error is None:
                if self._notices:
                    self._notices.discard(portable.key)
                self._send(portable, routed, owner)
        if error is not None:
            model.end_sequence(sequence)
            responder.fail(error, REJECTED)
        elif is_here:
            self._owned.note(portable)
            try:
                model.submit_here(request, routed)
            except Exception:
                self._forget(routed)
                raise

    def end_sequence(self, model: BaseModel, sequence: int | str) -> None:
        """As `Model.end_sequence`. The notice follows the sequence's earlier requests to its owner."""
        parameters = RequestParameters(sequence_id=sequence)
        notice = PortableRequest(model.name, model.version, None, parameters, time.perf_counter_ns())
        with self._changed:
            owner = _HELD if self._is_paused else self._owner(sequence)
            is_new = notice.key not in self._notices and len(self._notices) < _MAX_NOTICES
            if owner != self._serial and is_new and len(str(sequence)) <= MAX_ID_LENGTH:
                self._notices.add(notice.key)
                responder = _Notice(partial(self._notices.discard, notice.key))
                self._send(notice, _Routed(responder, sequence, 0, self._forget), owner)
        if owner == self._serial:
            model.end_sequence_here(sequence)

    def _run(self) -> None:
        self._dispatcher.thread = threading.get_ident()
        self._dispatcher.loop.run_forever()

    def _owner(self, sequence: int | str) -> int:
        owner = self._exceptions.get(sequence)
        return owner if owner in self._members else owner_by_hash(sequence, self._members)

    def _send(self, request: PortableRequest, routed: "_Routed", owner: int) -> None:
        """Hold the request or forward it, unless this worker is the owner."""
        self._place(routed, owner)
        if owner == _HELD:
            self._held.append((request, routed))
        elif routed.peer is not None:
            self._dispatcher.post(partial(routed.peer.forward, request, routed))

    def _place(self, routed: "_Routed", owner: int) -> None:
        self._in_progress[routed], routed.peer = owner, self._peers.get(owner)
        self._counts[owner] += 1
        self._bytes[owner] += routed.size

    def _forget(self, routed: "_Routed") -> None:
        with self._changed:
            if (owner := self._in_progress.pop(routed, None)) is not None:
                self._counts[owner] -= 1
                self._bytes[owner] -= routed.size

    def _on_change(self, serial: int, peer: Peer) -> None:
        with self._changed:
            if peer.has_ended:
                self._peers.pop(serial, None)
                self._members.discard(serial)
            elif not self.is_stopping:  # The other worker stops alone, and this one's clients would keep it forever.
                peer.say_done()
            self._changed.notify_all()

    def _wait_for_each(self, action: Callable[[Peer], None], is_over: Callable[[Peer], bool], deadline: float) -> None:
        with self._changed:
            for peer in self._peers.values():
                self._dispatcher.post(partial(action, peer))
            self._changed.wait_for(lambda: all(map(is_over, self._peers.values())), deadline - time.monotonic())


@dataclass(slots=True, eq=False)
class _Routed(ForwardingResponder):
    """A request's responder, which also tells the router when the request has ended."""

    responder: Responder
    sequence: int | str
    size: int
    on_end: Callable[["_Routed"], None]
    peer: Peer | None = None  # None if this worker owns the sequence.

    def send(
        self,
        outputs: Arrays | None,
        timing: Timing,
        *,
        final: bool = True,
        parameters: ReplyParameters | None = None,
    ) -> None:
        if final:
            self.on_end(self)
        self.responder.send(outputs, timing, final=final, parameters=parameters)

    def fail(self, error: Exception, reason: str, *, final: bool = True) -> None:
        if final:
            self.on_end(self)
        self.responder.fail(error, reason, final=final)


class _Notice:
    """The `Responder` of a notice, which no client waits for."""

    is_open, request_id = True, ""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end

    def send(self, *reply: object, **keywords: object) -> None:
        self._on_end()

    fail = send

    def when_ready(self, callback: Callable[[], None]) -> None:
        callback()
