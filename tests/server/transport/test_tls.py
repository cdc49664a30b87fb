import random
import ssl
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from tests.server.transport.probe import PATIENCE, front_end, limited
from tests.server.transport.raw import RawClient, framed
from trtserve import InputError
from trtserve.server.options import ServerOptions

pytestmark = pytest.mark.usefixtures("no_errors_logged")
OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


@pytest.fixture
def server(probe, transport, tls):
    with front_end(probe, transport, tls_cert=tls.cert, tls_key=tls.key) as running:
        yield running


def secured(server, authority):
    return grpc.secure_channel(server.address, grpc.ssl_channel_credentials(authority), OPTIONS)


def trusting(tls):
    context = ssl.create_default_context(cafile=tls.authority)
    context.set_alpn_protocols(["h2"])
    return context


def test_calls_pass(server, tls):
    messages = [b"small", random.Random(0).randbytes(6 << 20), b""]
    with secured(server, tls.authority.read_bytes()) as channel:
        assert all(channel.unary_unary("/probe/Echo")(each, timeout=PATIENCE) == each for each in messages)
        replies = channel.stream_stream("/probe/Chat")(iter(messages), timeout=PATIENCE)
        assert all(a == b for a, b in zip(replies, messages, strict=True))


def test_clients_without_tls_or_trust_fail_alone(server, tls, probe):
    for channel in (grpc.insecure_channel(server.address, OPTIONS), secured(server, trustme.CA().cert_pem.bytes())):
        with channel:
            call = channel.unary_unary("/probe/Echo").future(b"", timeout=PATIENCE)
            assert call.code() == grpc.StatusCode.UNAVAILABLE
    assert not probe.seen
    with RawClient(server, context=trusting(tls)) as client:
        assert client.socket.selected_alpn_protocol() == "h2"
        assert client.is_served()


def test_a_stop_delivers_a_large_last_reply(server, tls, probe):
    with ThreadPoolExecutor(1) as pool, RawClient(server, context=trusting(tls)) as client:
        exchange = client.start("Hold", framed(b""))
        call = probe.held.get(timeout=PATIENCE)
        stopped = pool.submit(server.stop, PATIENCE)
        client.wait(lambda: len(client.goaways) == 2)
        call.finish(bytes(2 << 20))
        assert [len(each) for each in client.finish(exchange).messages] == [2 << 20]
    assert stopped.result()


def test_a_handshake_that_never_starts_is_dropped(probe, tls):
    options = ServerOptions(tls_cert=tls.cert, tls_key=tls.key)
    with limited(probe, options, handshake_seconds=0.05) as server, RawClient(server, greet=False) as client:
        assert client.socket.recv(1) == b""


def test_faulty_files_are_refused(probe, transport, tls, tmp_path):
    other, encrypted, junk = tmp_path / "other.pem", tmp_path / "encrypted.pem", tmp_path / "junk.pem"
    trustme.CA().private_key_pem.write_to_path(other)
    junk.write_text("junk")
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"word")
    encrypted.write_bytes(serialization.load_pem_private_key(tls.key.read_bytes(), None).private_bytes(*form))
    for cert, key, words in [
        (tls.cert, None, "both `tls_cert` and `tls_key`"),
        (None, tls.key, "both `tls_cert` and `tls_key`"),
        (tls.cert, other, "do not belong together"),
        (tls.cert, encrypted, "is encrypted"),
        (junk, tls.key, "not valid PEM"),
        (tls.cert, junk, "not valid PEM"),
        (tls.cert, tmp_path / "absent.pem", "absent.pem"),
    ]:
        with pytest.raises(InputError, match=words):
            front_end(probe, transport, tls_cert=cert, tls_key=key)
