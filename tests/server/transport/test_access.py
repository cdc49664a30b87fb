"""Tokens, TLS, and host and origin checks. Tests of a public address fake it, and listen on loopback."""

import logging
import ssl

import grpc
import pytest
import tritonclient.grpc as triton
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.utils import InferenceServerException

from tests.support import RELU, ask_http, floats, other_addresses, save, server_process, serving
from trtserve import Client, ServerError
from trtserve.protocol.messages import ENGINE_SERVICE, INFERENCE_SERVICE, POOL
from trtserve.server.options import ServerOptions
from trtserve.server.transport.origins import OriginPolicy

TOKEN = "0123abcd"
BEARER = {"authorization": f"Bearer {TOKEN}"}
INPUTS = {"x": floats(1, 4)}


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "m.onnx", RELU)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_every_call_but_the_probes_needs_the_token(path, transport):
    services = map(POOL.FindServiceByName, (INFERENCE_SERVICE, ENGINE_SERVICE))
    methods = [f"/{service.full_name}/{method.name}" for service in services for method in service.methods]
    methods += [f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo" for version in ("v1", "v1alpha")]
    with (
        serving(path, token=TOKEN.encode(), transport=transport) as server,
        grpc.insecure_channel(server.address) as channel,
    ):

        def open_to(header):
            metadata = header and [("authorization", header)]
            codes = {each: channel.unary_unary(each).future(b"", 60, metadata).code() for each in methods}
            return {each.rpartition("/")[2] for each, code in codes.items() if code != grpc.StatusCode.UNAUTHENTICATED}

        for header in (None, TOKEN, "Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}0", f"Basic {TOKEN}"):
            assert open_to(header) == {"ServerLive", "ServerReady"}
        assert len(open_to(f"bearer {TOKEN}")) == len(methods) - 1
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 60).status == 1


@pytest.mark.slow
def test_the_token_from_the_command_line(path, tmp_path, cli, monkeypatch):
    (tmp_path / "token").write_text(f"\ufeff{TOKEN}\r\n", encoding="utf-8")
    log = tmp_path / "log"
    with server_process(log, path, "--token-file", tmp_path / "token", "--log-level", "debug") as (_, address):
        http, _ = other_addresses(log)
        for method, route in (("GET", "/v2"), ("GET", "/v2/models/m/stats"), ("POST", "/v2/repository/index")):
            assert [ask_http(http, method, route, None, each)[0] for each in ({}, BEARER)] == [401, 200]
        assert ask_http(http, "POST", "/v2/models/m/infer", bytes(16))[0] == 401
        assert ask_http(http, "GET", "/v2/health/ready")[0] == 200
        with Client(address, token=TOKEN) as client:
            assert client.infer("m", INPUTS)
        assert "needs a token" in cli("profile", f"grpc://{address}/m").refusal
        monkeypatch.setenv("TRTSERVE_TOKEN", TOKEN)
        assert cli("profile", f"grpc://{address}/m", "--json").json["layers"]
    assert TOKEN not in log.read_text()
    monkeypatch.setenv("TRTSERVE_TOKEN", " ")
    assert "TRTSERVE_TOKEN is not a token" in cli("serve", path, "--grpc-port", 0).refusal


def test_mutual_tls_on_both_ports(path, tls, tmp_path, transport):
    def identity(authority, name):
        issued, cert, key = authority.issue_cert(name), tmp_path / f"{name}.pem", tmp_path / f"{name}.key"
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        return cert, key

    def over_grpc(cert, key):
        with Client(server.address, tls_ca=tls.authority, tls_cert=cert, tls_key=key) as client:
            return client.infer("m", INPUTS)

    def over_http(cert, key):
        context = ssl.create_default_context(cafile=tls.authority)
        if cert:
            context.load_cert_chain(cert, key)
        return ask_http(server.addresses["http"], "GET", "/v2", context=context)[0] == 200

    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "clients.pem")
    files = {"tls_cert": tls.cert, "tls_key": tls.key, "tls_client_ca": tmp_path / "clients.pem"}
    with serving(path, transport=transport, **files) as server:
        for ask in (over_grpc, over_http):
            for stranger in ((None, None), identity(trustme.CA(), "stranger")):
                with pytest.raises((ServerError, OSError)):
                    ask(*stranger)
            assert ask(*identity(authority, "friend"))


@pytest.mark.usefixtures("exposed")
def test_beyond_loopback_it_warns_and_lets_nobody_load_or_see_paths(path, tmp_path, caplog):
    (tmp_path / "bad.onnx").touch()
    with serving(tmp_path, strict_readiness=False) as server, triton.InferenceServerClient(server.address) as client:
        for change in (client.load_model, client.unload_model):
            with pytest.raises(InferenceServerException, match=r"PERMISSION_DENIED.*model_control=True"):
                change("m")
        assert client.get_model_repository_index().models[0].reason == "see the server's log"
    (warning,) = warnings(caplog)
    assert "anyone who can reach 127.0.0.1 can run the models: give `token_file`" in warning


@pytest.mark.usefixtures("exposed")
@pytest.mark.parametrize(
    ("options", "words"),
    [({"control_token": TOKEN.encode()}, "give `tls_cert`"), ({"model_control": True}, "load and unload")],
)
def test_beyond_loopback_a_control_token_or_the_flag_allows_loading(path, caplog, options, words):
    with serving(path, **options) as server:
        assert ask_http(server.addresses["http"], "POST", "/v2/repository/models/m/unload", None, BEARER)[0] == 200
        assert not server.manager.load_specs
    assert words in warnings(caplog)[-1]


def test_a_web_page_cannot_unload(path, caplog):
    with serving(path) as server:
        page = {"Origin": "http://localhost:3000"}
        assert ask_http(server.addresses["http"], "POST", "/v2/repository/models/m/unload", None, page)[0] == 403
        assert server.manager.load_specs
    assert not warnings(caplog)


def statuses(addresses, host=None, origin=None):
    """From the HTTP port, the metrics port and the gRPC port. The headers are only sent, and never looked up."""
    headers = {name: value for name, value in (("host", host), ("origin", origin)) if value}
    with grpc.insecure_channel(addresses["grpc"], host and [("grpc.default_authority", host)]) as channel:
        call = channel.unary_unary(f"/{INFERENCE_SERVICE}/ServerLive").future(b"", 60, origin and [("origin", origin)])
        over_grpc = {"OK": 200, "PERMISSION_DENIED": 403}[call.code().name]
    routes = ("http", "/v2/health/live"), ("metrics", "/metrics")
    return {*(ask_http(addresses[name], "GET", route, None, headers)[0] for name, route in routes), over_grpc}


def test_on_loopback_every_port_refuses_a_foreign_host_or_origin(path, transport):
    with serving(path, transport=transport) as server:
        assert statuses(server.addresses, "localhost:1", "http://localhost:3000") == {200}
        # grpcio hides a call's host, so there only the HTTP ports check it.
        assert statuses(server.addresses, host="page.example") == ({200, 403} if transport == "grpcio" else {403})
        assert statuses(server.addresses, "page.example:8001", "http://page.example:8001") == {403}
        assert statuses(server.addresses, origin="https://page.example") == {403}
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [0] * 4}]}
        for name, keyword in (("Host", "`allow_host`"), ("Origin", "`allow_origin`")):
            status, reply = ask_http(server.addresses["http"], "POST", "/v2/models/m/infer", body, {name: "null"})
            assert (status, keyword in reply["error"]) == (403, True)


@pytest.mark.slow
def test_flags_let_a_proxys_names_in_on_every_worker(path, tmp_path, cli):
    flags = "--allow-host", "Models.Example", "--allow-origin", "https://app.example:443/", "--workers", 2
    with server_process(tmp_path / "log", path, *flags) as (_, address):
        addresses = dict(zip(("http", "metrics", "grpc"), (*other_addresses(tmp_path / "log"), address), strict=True))
        for _ in range(2):
            assert statuses(addresses, "models.example:443", "https://app.example") == statuses(addresses) == {200}
        for _ in range(2):
            assert statuses(addresses, "other.example") == statuses(addresses, origin="http://app.example") == {403}
    assert "expected one name" in cli("serve", path, "--allow-host", "https://models.example").refusal
    assert "expected a scheme" in cli("serve", path, "--allow-origin", "app.example").refusal


def admits(host=None, origin=None, *, is_loopback=True, has_tls=False, **options):
    policy = OriginPolicy("own.example", ServerOptions(**options), is_loopback=is_loopback, has_tls=has_tls)
    try:
        policy.check(*(None if header is None else header.encode() for header in (host, origin)))
    except ServerError:
        return False
    return True


def test_loopback_has_many_spellings_and_no_other_name_passes_for_it():
    local = ["LocalHost.:80", "a.localhost", "127.0.0.2", "[::1]:1", "[::ffff:127.0.0.1]", "0.0.0.0:8000"]
    foreign = ["localhost.example", "127.0.0.1.example", "localhost@a.example", "localhost:1@a.example", "xlocalhost"]
    foreign += ["192.0.2.1", "[2001:db8::1]", "localhost,a.example", "a.example/.localhost", "é", "[::1"]
    assert [name for name in local + foreign if admits(name)] == local
    assert [name for name in local + foreign if admits(origin=f"http://{name}")] == local
    assert admits("own.example") and admits("%5B::1%5D:1,127.0.0.1:1") and admits("")
    assert not admits(origin="null") and not admits(origin="")
    assert admits("a.example", "null", allowed_hosts=("*",), allowed_origins=("*",))


def test_beyond_loopback_only_listed_headers_are_checked_and_tls_skips_the_host_check():
    assert admits("a.example", "https://a.example", is_loopback=False)
    listed = {"is_loopback": False, "allowed_hosts": ("a.example",)}
    assert [admits(name, **listed) for name in ("a.example", "192.0.2.1:8000", "b.example")] == [True, True, False]
    assert not admits(origin="https://a.example", is_loopback=False, allowed_origins=("https://b.example:443",))
    assert admits("a.example", has_tls=True) and not admits(origin="https://a.example", has_tls=True)
