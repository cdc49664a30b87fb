"""Control has its own token, and tokens and certificates are replaced while the server runs."""

import asyncio
import os
import queue
import signal
import socket
import ssl
from contextlib import contextmanager

import grpc
import psutil
import pytest
import trustme

from tests.server.local import errors
from tests.server.ray.test_gateway import on_cluster
from tests.support import RELU, ask_http, floats, other_addresses, save, scrape, server_process, serving, wait_until
from trtserve import AsyncClient, Client, InputError, Server, ServerError
from trtserve.protocol.messages import INFERENCE_SERVICE, inference
from trtserve.server.credentials import watcher
from trtserve.server.credentials.access import Credentials
from trtserve.server.credentials.tokens import read_tokens
from trtserve.server.options import ServerOptions

INPUTS = {"x": floats(1, 4)}
ECHO = """
import triton_python_backend_utils as utils, numpy, os

class TritonPythonModel:
    def execute(self, requests):
        secrets = sum(name.endswith("_TOKEN") for name in os.environ if name.startswith("TRTSERVE"))
        return [utils.InferenceResponse([utils.Tensor("y", numpy.array([os.getpid(), secrets]))]) for _ in requests]
"""
ECHO_CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: [1, 4] }
output { name: "y" data_type: TYPE_INT64 dims: [2] }
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model") / "m.onnx", RELU)


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(watcher, "POLL_SECONDS", 0.01)


def status(address, action, **credentials):
    with Client(address, **credentials) as client:
        try:
            action(client)
        except ServerError as error:
            return error.status
    return "OK"


def infer(client):
    client.infer("m", INPUTS)


def accepted(address, *tokens):
    return [each for each in tokens if status(address, infer, token=each) == "OK"]


def put(file, content):
    """Write a file in one step, so that no poll sees half of it."""
    (new := file.with_suffix(".new")).write_bytes(content)
    return new.replace(file)


@contextmanager
def open_stream(address, token):
    """Yields a function that sends a request on one stream, and returns the stream's status."""
    requests, request = queue.Queue(), inference.ModelInferRequest(model_name="m", raw_input_contents=[bytes(16)])
    request.inputs.add(name="x", datatype="FP32", shape=[1, 4])

    def ask():
        requests.put(request.SerializeToString())
        try:
            return inference.ModelStreamInferResponse.FromString(next(replies)).error_message or "OK"
        except grpc.RpcError as error:
            return error.code().name

    with grpc.insecure_channel(address) as channel:
        start = channel.stream_stream(f"/{INFERENCE_SERVICE}/ModelStreamInfer")
        replies = start(iter(requests.get, None), 60, [("authorization", f"Bearer {token}")])
        try:
            yield ask
        finally:
            requests.put(None)


UNKNOWN, DENIED = "UNAUTHENTICATED", "PERMISSION_DENIED"
SLOW = pytest.mark.slow


@pytest.mark.usefixtures("exposed")
@pytest.mark.parametrize(
    ("options", "expected"),  # For no token, the inference token and the control token.
    [
        ({"token": b"user"}, [UNKNOWN, DENIED, UNKNOWN]),
        ({"token": b"user", "control_token": b"other\nadmin"}, [UNKNOWN, DENIED, "OK"]),
        pytest.param({"control_token": b"admin"}, [DENIED, DENIED, "OK"], marks=SLOW),
        pytest.param({"token": b"user", "model_control": True}, [UNKNOWN, "OK", UNKNOWN], marks=SLOW),
        pytest.param(
            {"token": b"user", "control_token": b"admin", "model_control": True}, [UNKNOWN, DENIED, "OK"], marks=SLOW
        ),
        pytest.param({"control_token": b"admin", "model_control": False}, [DENIED, DENIED, DENIED], marks=SLOW),
    ],
)
def test_who_may_change_a_server_beyond_loopback(path, options, expected):
    tokens, codes = (None, "user", "admin"), {"OK": 200, UNKNOWN: 401, DENIED: 403}
    with serving(path, **options) as server:
        for action in (
            lambda client: client.unload_model("m"),
            lambda client: client.load_model("m"),
            lambda client: client.sampled_profile("m", seconds=0.001),
        ):
            assert [status(server.address, action, token=each) for each in tokens] == expected
        for token, outcome in zip(tokens, expected, strict=True):
            headers = token and {"authorization": f"Bearer {token}"}
            reply = ask_http(server.addresses["http"], "POST", "/v2/repository/models/m/load", None, headers)
            assert reply[0] == codes[outcome]
            with grpc.insecure_channel(server.address) as channel:
                for method in ("TraceSetting", "LogSettings"):
                    call = channel.unary_unary(f"/{INFERENCE_SERVICE}/{method}")
                    assert call.future(b"", 60, headers and [*headers.items()]).code().name == outcome
            for action in (infer, lambda client: client.sampled_profile("m")):
                assert status(server.address, action, token=token) == (UNKNOWN if outcome == UNKNOWN else "OK")


@pytest.mark.usefixtures("exposed")
def test_a_client_certificate_gives_no_control_and_the_probes_need_none(path, tls):
    files = {"tls_cert": tls.cert, "tls_key": tls.key}
    with serving(path, tls_client_ca=tls.authority, **files) as server:
        assert status(server.address, infer, tls_ca=tls.authority, **files) == "OK"
        assert status(server.address, lambda client: client.unload_model("m"), tls_ca=tls.authority, **files) == DENIED

        def answers():
            paths = "/v2/health/live", "/v2/health/ready", "/v2", "/v2/models/m/ready"
            return [ask_http(server.addresses["metrics"], "GET", each)[0] for each in paths]

        assert status(server.address, infer, tls_ca=tls.authority) == "UNAVAILABLE"
        samples = scrape(server.addresses["metrics"])
        assert {kind for each in samples if "refused" in each.name and each.value for kind in each.labels.values()} == {
            "control",
            "certificate",
        }
        assert answers() == [200, 200, 404, 404]
        server.registry.device_fault = "lost"
        assert answers() == [400, 400, 404, 404]


@pytest.mark.slow
def test_an_embedded_server_follows_a_kubernetes_secret_and_ends_revoked_streams(path, tmp_path, transport, caplog):
    def publish(name, content):
        (tmp_path / name).mkdir()
        (tmp_path / name / "token").write_text(content)
        (tmp_path / "..next").symlink_to(name)
        (tmp_path / "..next").replace(tmp_path / "..data")

    publish("first", "old\n\nkept\r\n")
    (file := tmp_path / "token").symlink_to("..data/token")
    with Server(path, grpc_port=0, transport=transport, token_file=file, control_token="admin") as server:
        address, tokens = f"127.0.0.1:{server.grpc_port}", (None, "old", "#old", "kept", "new")
        assert signal.getsignal(signal.SIGHUP) in (signal.SIG_DFL, signal.SIG_IGN)
        with open_stream(address, "old") as old, open_stream(address, "kept") as kept:
            assert (old(), kept()) == ("OK", "OK")
            for count, broken in enumerate(("", "new\ntwo words"), 1):
                publish(f"broken{count}", broken)
                wait_until(lambda count=count: len(errors(caplog)) == count)
                assert accepted(address, *tokens) == ["old", "kept"]
            assert "line 2 of" in errors(caplog)[1] and "two words" not in caplog.text
            publish("second", "kept\n#old\nnew\n")
            wait_until(lambda: old() == UNKNOWN)
            assert (accepted(address, *tokens), kept()) == (["kept", "new"], "OK")

        async def unload():
            async with AsyncClient(address, token="admin") as client:
                await client.unload_model("m", unload_dependents=True)
                return await client.is_ready("m")

        assert not asyncio.run(unload())


def test_a_half_written_or_missing_file_is_never_used(tmp_path, caplog):
    options = ServerOptions(control_token_file=(file := put(tmp_path / "token", b"old")))
    credentials, changes = Credentials(options), []
    polls = watcher.CredentialWatcher(options, credentials, lambda secrets: changes.append(secrets.control_tokens))
    for content in (b"old", b"old", b"", b"n", b"n", b"nearly\n", b"new\n", b"new\n", None, None, None, b"new", b"new"):
        file.unlink(missing_ok=True) if content is None else file.write_bytes(content)
        polls.poll()
    assert changes == [b"new"]
    half_written, missing = errors(caplog)
    assert "half written" in half_written and f"{file} does not exist" in missing


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_comment_is_never_a_token(tmp_path, encoding):
    assert read_tokens(put(tmp_path / "token", "# Team A\r\n #old\r\na#b\r\n#".encode(encoding))) == b"a#b"
    for text in ("", "#", "#TODO\n"):
        with pytest.raises(InputError, match="holds no token"):
            read_tokens(put(tmp_path / "token", text.encode(encoding)))


def test_a_server_that_is_not_live_asks_to_exit(path):
    with serving(path, exit_when_not_live=True) as server:
        assert server.reason_to_exit() is None
        server.registry._stuck_fault = "a model is stuck"
        assert server.reason_to_exit() == "exit_when_not_live=True asks: a model is stuck"


def test_bad_tokens_are_refused_at_the_start(path, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="1,025 lines"):
        read_tokens(put(tmp_path / "many", b"a\n" * 1025))
    with pytest.raises(InputError, match="either `control_token` or `control_token_file`"):
        Server(path, control_token="a", control_token_file=tmp_path / "many")
    monkeypatch.setenv("TRTSERVE_CONTROL_TOKEN", "\n")
    with pytest.raises(InputError, match="TRTSERVE_CONTROL_TOKEN is not a token"):
        Server(path)


class Identity:
    """A CA, and a certificate from it that suits both a server and a client."""

    def __init__(self, folder):
        folder.mkdir()
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1")
        self.ca = put(folder / "ca.pem", authority.cert_pem.bytes())
        self.cert = put(folder / "cert.pem", issued.cert_chain_pems[0].bytes())
        self.key = put(folder / "key.pem", issued.private_key_pem.bytes())

    def context(self, server):
        context = ssl.create_default_context(cafile=server.ca)
        context.load_cert_chain(self.cert, self.key)
        return context

    def reaches(self, addresses, server):
        """The set of outcomes on the two ports."""
        try:
            over_http = ask_http(addresses["http"], "GET", "/v2", context=self.context(server))[0] == 200
        except OSError:
            over_http = False
        files = {"tls_ca": server.ca, "tls_cert": self.cert, "tls_key": self.key}
        return {over_http, status(addresses["grpc"], infer, **files) == "OK"}


@pytest.fixture
def identities(tmp_path):
    """The server's options, which name copies of the first identity's files, and two identities."""
    old, new = Identity(tmp_path / "old"), Identity(tmp_path / "new")
    files = {"tls_cert": old.cert, "tls_key": old.key, "tls_client_ca": old.ca}
    return {name: put(tmp_path / name, file.read_bytes()) for name, file in files.items()}, old, new


@pytest.mark.slow
def test_the_key_the_certificate_and_the_client_ca_change_one_after_the_other(path, identities, transport, caplog):
    files, old, new = identities
    with serving(path, transport=transport, **files) as server:

        def resume(session):
            host, _, port = server.addresses["http"].partition(":")
            with context.wrap_socket(socket.create_connection((host, port), 60), False, True, True, host, session) as s:
                s.sendall(b"GET /v2 HTTP/1.1\r\nHost: localhost\r\n\r\n")
                if not s.recv(1024):
                    raise ConnectionError
                return s.session

        context = old.context(old)
        session = resume(resume(None))
        put(files["tls_key"], new.key.read_bytes())
        wait_until(lambda: errors(caplog))
        assert "do not belong together" in errors(caplog)[0]
        assert (old.reaches(server.addresses, old), new.reaches(server.addresses, old)) == ({True}, {False})
        put(files["tls_client_ca"], b"")
        wait_until(lambda: "holds no certificate" in errors(caplog)[-1])
        assert (old.reaches(server.addresses, old), new.reaches(server.addresses, old)) == ({True}, {False})
        put(files["tls_client_ca"], new.ca.read_bytes())
        wait_until(lambda: new.reaches(server.addresses, old) == {True})
        assert old.reaches(server.addresses, old) == {False}
        with pytest.raises(OSError):
            resume(session)
        put(files["tls_cert"], new.cert.read_bytes())
        wait_until(lambda: new.reaches(server.addresses, new) == {True})


@pytest.mark.slow
def test_the_gateway_on_ray_follows_its_files_and_keeps_them_from_the_replicas(path, tmp_path):
    file = put(tmp_path / "token", b"first-token")
    with on_cluster(path, replicas=1, token_file=file, control_token=b"control-token") as cluster:
        address = cluster.addresses["grpc"]
        assert accepted(address, None, "first-token", "control-token") == ["first-token", "control-token"]
        for token, code in ((None, 401), ("first-token", 403), ("control-token", 200)):
            headers = token and {"authorization": f"Bearer {token}"}
            for settings in ("/v2/logging", "/v2/trace/setting"):
                assert ask_http(cluster.addresses["http"], "POST", settings, {}, headers)[0] == code
        put(file, b"second-token\n")
        wait_until(lambda: accepted(address, "first-token", "second-token") == ["second-token"])
        assert ask_http(cluster.addresses["metrics"], "GET", "/v2/health/ready")[0] == 200
        assert b"-token" not in cluster.replica_set.sent


@pytest.mark.slow
def test_sighup_ends_no_process_and_a_new_worker_gets_the_last_good_credentials(
    path, tmp_path, identities, monkeypatch
):
    (files, _, new), log, token = identities, tmp_path / "log", put(tmp_path / "token", b"first")
    (tmp_path / "models/echo/1").mkdir(parents=True)
    (tmp_path / "models/echo/1/model.py").write_text(ECHO)
    (tmp_path / "models/echo/config.pbtxt").write_text(ECHO_CONFIG)
    monkeypatch.setenv("TRTSERVE_CONTROL_TOKEN", "admin")
    flags = [f"--{name.replace('_', '-')}={file}" for name, file in files.items()]
    flags += ["--token-file", token, "--workers", 2, "--allow-host-code"]
    with server_process(log, path, tmp_path / "models", *flags) as (process, _):

        def models(token):
            """The Python models' processes, which new connections reach in turn."""
            request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [0] * 4}]}
            arguments = "POST", "/v2/models/echo/infer", request, {"authorization": f"Bearer {token}"}
            replies = [ask_http(other_addresses(log)[0], *arguments, new.context(new)) for _ in range(2)]
            return {tuple(reply["outputs"][0]["data"]) for code, reply in replies if code == 200}

        everyone = [server := psutil.Process(process.pid), *server.children(recursive=True)]
        put(token, b"second\n")
        for name, file in zip(files, (new.cert, new.key, new.ca), strict=True):
            put(files[name], file.read_bytes())
        for each in everyone:
            each.send_signal(signal.SIGHUP)
        wait_until(lambda: log.read_text().count("the new credentials are in use") == 3)
        before = models("second")
        assert len(before) == 2 and {pid for pid, _ in before} <= {each.pid for each in everyone}
        assert {secrets for _, secrets in before} == {0}
        assert not models("first") and "being replaced" not in log.read_text()

        for file in (token, *files.values()):
            put(file, b"")
        os.kill(psutil.Process(min(before)[0]).ppid(), signal.SIGKILL)
        wait_until(lambda: "serves again" in log.read_text())
        assert len(after := models("second")) == 2 and len(after & before) == 1
        assert not models("first")
        process.terminate()
        assert process.wait(60) == 0
