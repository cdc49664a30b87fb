"""OpenAI's API, as the stock client and as curl would use it."""

import base64
import json
import logging
import random
import re
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import openai
import pytest
import trustme

from tests.server.ray.test_gateway import on_cluster
from tests.server.tracing.receiver import receiving, traceparent
from tests.support import adding, ask_http, build, f32, put_model, real_model, reference, served, serving
from tests.text_models import POSITIONS, TEXTS, WIDTH, encoder, tensors, text_engine, unit
from trtserve import Client, Engine, InputError, ServerError
from trtserve.core.errors import ExecutionError
from trtserve.core.option_names import as_flag, using_spelling
from trtserve.protocol.status import overflow
from trtserve.server.api import decoding
from trtserve.server.api.rest import documents
from trtserve.server.api.rest.embeddings import EmbeddingsWriter
from trtserve.server.api.rest.openai_api import openai_error_reply
from trtserve.server.memory_budget import MemoryBudget
from trtserve.server.models.text_input import MAX_TEXT_BYTES, MAX_TEXTS
from trtserve.server.tracing import exporter
from trtserve.server.transport.limits import too_large

TOKEN, EMBEDDINGS = "a-token-for-the-tests", "/v1/embeddings"
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}
TOO_LONG = "cat " * POSITIONS


def stock_client(address, key=TOKEN, **options):
    transport = openai.DefaultHttpxClient(trust_env=False, **options)
    return openai.OpenAI(base_url=f"http://{address}/v1", api_key=key, http_client=transport, timeout=60)


def expected(texts):
    alone = {text: reference(encoder(), **tensors(text))["last_hidden_state"][0].mean(0) for text in set(texts)}
    return unit(np.array([alone[text] for text in texts]))


def vectors(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data])


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openai")
    text_engine(folder / "files", postprocess="embedding").save(folder / "m.engine")
    text_engine(folder / "files", encoder("logits", 1), postprocess="rerank").save(folder / "ranker.engine")
    build(adding(1)).save(folder / "numbers.engine")
    (folder / "broken.engine").write_bytes(b"junk")
    return sorted(folder.glob("*.engine"))


@pytest.fixture(scope="module")
def receiver():
    with pytest.MonkeyPatch.context() as patch, receiving() as running:
        patch.setattr(exporter, "_PAUSE_SECONDS", 0.005)
        yield running


@pytest.fixture(scope="module")
def server(engines, receiver):
    with serving(*engines, token=TOKEN.encode(), access_log=True, trace_endpoint=receiver.url, trace_rate=0) as running:
        yield running


@pytest.fixture(scope="module")
def sent():
    return []


@pytest.fixture(scope="module")
def client(server, sent):
    with stock_client(server.addresses["http"], event_hooks={"request": [sent.append]}) as opened:
        yield opened


@pytest.fixture
def post(server):
    def send(body, headers=AUTHORIZED, method="POST", path=EMBEDDINGS):
        return ask_http(server.addresses["http"], method, path, body, headers)

    return send


@pytest.mark.parametrize("keywords", [{}, {"encoding_format": "float", "dimensions": WIDTH, "user": "someone"}])
def test_vectors_and_usage(client, keywords):
    reply = client.embeddings.create(model="m", input=TEXTS, **keywords)
    np.testing.assert_allclose(vectors(reply), expected(TEXTS), atol=1e-5)
    tokens = sum(tensors(text)["input_ids"].size for text in TEXTS)
    assert (reply.object, reply.model, reply.data[0].object) == ("list", "m", "embedding")
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == tokens


def test_one_string_with_nulls_for_the_defaults(post):
    status, reply = post({"input": "good", "model": "m", "encoding_format": None, "dimensions": None})
    assert status == 200 and len(reply["data"]) == 1
    np.testing.assert_allclose([reply["data"][0]["embedding"]], expected(["good"]), atol=1e-5)
    encoded = post({"input": "good", "model": "m", "encoding_format": "base64"})[1]["data"][0]["embedding"]
    assert np.frombuffer(base64.b64decode(encoded), "<f4").tolist() == reply["data"][0]["embedding"]


def test_the_most_texts_keep_their_order(post):
    texts = random.Random(0).choices(TEXTS, k=MAX_TEXTS)
    body = json.dumps({"model": "m", "input": texts})
    assert len(body) > documents.QUICK_JSON_BYTES
    np.testing.assert_allclose([each["embedding"] for each in post(body)[1]["data"]], expected(texts), atol=1e-5)


def test_a_long_text_is_cut_only_on_request(client):
    with pytest.raises(openai.BadRequestError, match=f"text 1 has {POSITIONS + 2} tokens.* at most {POSITIONS}"):
        client.embeddings.create(model="m", input=["good", TOO_LONG])
    reply = client.embeddings.create(model="m", input=TOO_LONG, extra_body={"truncate": True})
    np.testing.assert_allclose(vectors(reply), expected(["cat " * (POSITIONS - 2)]), atol=1e-5)
    assert reply.usage.total_tokens == POSITIONS


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"input": [5, 6]}, "token ids.*check_embedding_ctx_length=False"),
        ({"input": [[5, 6]] * 3000}, "token ids"),
        ({"input": [[5] * 9000]}, "token ids"),
        ({"input": [["good", "bad"]]}, "text 0 of 'input' is of another type"),
        ({"input": ["good", 5]}, "text 1 of 'input' is of another type"),
        ({"input": ["good", ""]}, "text 1 of 'input' is empty"),
        ({"input": "\ud800"}, "half a surrogate pair"),
        ({"input": []}, "'input' is empty"),
        ({"input": None}, "'input' is missing"),
        ({"input": {"text": "good"}}, "'input' is of another type"),
        ({"input": ["good"] * (MAX_TEXTS + 1)}, "2,049 texts, expected at most 2,048"),
        ({"input": "a" * (MAX_TEXT_BYTES + 1), "truncate": True}, "1,048,577 characters"),
        ({"input": "é" * (MAX_TEXT_BYTES // 2 + 1), "truncate": True}, "1,048,578 bytes"),
        ({"model": None}, "'model' is missing"),
        ({"model": "numbers"}, "'numbers' gives no embedding"),
        ({"model": "ranker"}, "'ranker' gives no embedding"),
        ({"dimensions": 4}, f"'dimensions' is 4, but model 'm' gives {WIDTH}"),
        ({"dimensions": True}, "'dimensions' is of another type"),
        ({"encoding_format": ["int8"]}, "expected 'float' or 'base64'"),
        ({"truncate": "yes"}, "'truncate' is of another type"),
        ({"input_type": "query"}, "has 'input_type', expected only"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_faulty_request_is_refused_in_openais_form(post, changes, words):
    status, reply = post({"model": "m", "input": "good"} | changes)
    assert re.search(words, reply["error"].pop("message"))
    assert (status, reply) == (400, {"error": {"type": "invalid_request_error", "param": None, "code": None}})


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        (("",), 400, "not JSON"),
        (('{"model":"m","input":"good","input":"bad"}',), 400, "more than once"),
        (("{}", {}), 401, "token"),
        ((None, {}, "GET", "/v1/models"), 401, "token"),
        (("{}", AUTHORIZED | {"Origin": "https://example.com"}), 403, "origin"),
        (("{}", AUTHORIZED | {"Host": "example.com"}), 403, "host"),
        (("{}", AUTHORIZED, "POST", "/v1/chat/completions"), 404, "try /v1/embeddings"),
        ((None, AUTHORIZED, "GET"), 405, "takes POST"),
        ((None, AUTHORIZED, "DELETE", "/v1/models/m"), 405, "takes GET"),
        ((None, AUTHORIZED | {"Content-Length": str(1 << 40)}), 413, "over the limit"),
        (("{}", AUTHORIZED | {"Content-Encoding": "br"}), 415, "gzip"),
    ],
)
def test_the_transports_errors_have_that_form_too(post, request_, status, words):
    code, reply = post(*request_)
    assert code == status and words in reply["error"]["message"]
    assert reply["error"].keys() == {"message", "type", "param", "code"}


def test_models(client):
    assert sorted(each.id for each in client.models.list()) == ["m", "numbers", "ranker"]
    assert client.models.retrieve("m").to_dict() == {"id": "m", "object": "model", "created": 0, "owned_by": "trtserve"}
    for name in ("org/absent", "broken"):
        for call in (client.models.retrieve, lambda name: client.embeddings.create(model=name, input="good")):
            with pytest.raises(openai.NotFoundError, match=name) as raised:
                call(name)
            assert raised.value.code == "model_not_found"


def test_a_wrong_key(client):
    with pytest.raises(openai.AuthenticationError) as raised:
        client.with_options(api_key="another").embeddings.create(model="m", input="good")
    assert raised.value.code == "invalid_api_key"


@pytest.mark.parametrize(
    ("error", "status", "attempts"),
    [
        (MemoryBudget(1 << 30).refusal(1 << 20, "a run"), 429, 3),
        (MemoryBudget(1 << 30).refusal(1 << 31, "a run"), 413, 1),
        (ServerError("UNAVAILABLE", "the server stopped"), 503, 3),
        (ExecutionError("the model failed"), 500, 1),
    ],
)
def test_the_client_retries_only_when_that_can_help(server, client, sent, monkeypatch, error, status, attempts):
    monkeypatch.setattr(served(server, "m"), "submit", lambda _, responder: responder.fail(error, "OTHER"))
    monkeypatch.setattr(client, "_calculate_retry_timeout", lambda *_, **__: 0)
    sent.clear()
    with pytest.raises(openai.APIStatusError) as raised:
        client.embeddings.create(model="m", input="good")
    assert (raised.value.status_code, len(sent)) == (status, attempts)


@pytest.mark.parametrize("spelling", [nullcontext, partial(using_spelling, as_flag)])
def test_every_limit_that_a_request_can_never_fit_gives_413(spelling):
    budget = MemoryBudget(1 << 30)
    with spelling():
        with pytest.raises(ServerError) as decoded:
            decoding._check_size("text", 2, 1)
        never = budget.refusal(1 << 31, "a run"), budget.runs.refusal(1 << 31), too_large(None, 1), decoded.value
        later = budget.refusal(1, "'send less'"), overflow("{} wait", 1, 0, 0, 1, 1)
    assert [openai_error_reply(each).code for each in (*never, *later)] == [413] * 4 + [429] * 2


def test_a_vector_that_is_not_finite_or_not_of_the_asked_size_is_never_sent():
    with pytest.raises(InputError, match="'dimensions' is 2, but model 'm' gives 1"):
        EmbeddingsWriter("m", 2, as_base64=True).write({"embedding": f32([[1]])}, b"", 0, 0, {"input_tokens": 2})
    with pytest.raises(ExecutionError, match="NaN or infinity for text 1"):
        EmbeddingsWriter("m", as_base64=True).write({"embedding": f32([[1], [np.nan]])}, b"", 0, 0, {"input_tokens": 2})


def test_statistics_traces_and_the_access_log_name_the_model(post, receiver, caplog):
    def counts():
        (found,) = post(None, AUTHORIZED, "GET", "/v2/models/m/stats")[1]["model_stats"]
        return np.array([found["inference_stats"][kind]["count"] for kind in ("success", "fail")])

    before, texts = counts(), ['", "model": "numbers"'] * 400
    with caplog.at_level(logging.INFO):
        assert post({"input": texts, "model": "m"}, AUTHORIZED | traceparent(19))[0] == 200
        assert post({"model": "m", "input": [1]})[0] == 400
    logged = [(each.model, each.status) for each in caplog.records if getattr(each, "method", "").startswith("POST")]
    assert logged == [("m", "OK"), ("m", "INVALID_ARGUMENT")]
    assert (counts() - before).tolist() == [1, 1]
    assert receiver.tree(19)[0] == "infer m"


def test_the_other_http_routes_take_text_too(post):
    status, reply = post({"text": TEXTS}, path="/v2/models/m/generate")
    assert status == 200
    np.testing.assert_allclose(reply["embedding"], expected(TEXTS).ravel(), atol=1e-5)
    raw = post(TEXTS[2].encode(), AUTHORIZED | {"Inference-Header-Content-Length": "0"}, path="/v2/models/m/infer")[1]
    np.testing.assert_allclose(np.frombuffer(raw[-4 * WIDTH :], np.float32), expected(TEXTS)[2], atol=1e-5)


def test_trtserves_client_sends_a_str_a_list_and_pairs(server):
    with Client(server.addresses["grpc"], token=TOKEN) as client:
        np.testing.assert_allclose(client.infer("m", {"text": TEXTS})["embedding"], expected(TEXTS), atol=1e-5)
        np.testing.assert_allclose(client.infer("m", {"text": "good"})["embedding"], expected(["good"]), atol=1e-5)
        pairs = [("good", TEXTS[0]), ("bad dog", "good")]
        logits = [reference(encoder("logits", 1), **tensors(pair))["logits"][0] for pair in pairs]
        np.testing.assert_allclose(client.infer("ranker", {"text": pairs}, outputs=["logits"])["logits"], logits, 1e-4)
        assert client.engine_info("m").text.max_tokens == POSITIONS


def test_a_cached_reply_has_its_usage_and_its_own_format(engines, tmp_path):
    put_model(tmp_path / "m", Engine.load(engines[1]), config="response_cache { enable: true }")
    with serving(tmp_path / "m") as server, stock_client(server.addresses["http"]) as client:
        for keywords in ({}, {}, {"encoding_format": "float"}):
            reply = client.embeddings.create(model="m", input="bad dog", **keywords)
            np.testing.assert_allclose(vectors(reply), expected(["bad dog"]), atol=1e-5)
            assert reply.usage.total_tokens == 4
        client.embeddings.create(model="m", input=TOO_LONG, extra_body={"truncate": True})
        with pytest.raises(openai.BadRequestError):
            client.embeddings.create(model="m", input=TOO_LONG)
        (counts,) = ask_http(server.addresses["http"], "GET", "/v2/models/m/stats")[1]["model_stats"]
    assert counts["inference_stats"]["cache_hit"]["count"] == 2


def check_a_whole_server(address):
    with stock_client(address) as client:
        for texts in (TEXTS, TEXTS * 200):
            np.testing.assert_allclose(
                vectors(client.embeddings.create(model="m", input=texts)), expected(texts), 0, 1e-5
            )
        assert [each.id for each in client.models.list()] == ["m"]
        with pytest.raises(openai.BadRequestError, match=f"at most {POSITIONS}"):
            client.embeddings.create(model="m", input=TOO_LONG)
        with pytest.raises(openai.NotFoundError) as raised:
            client.embeddings.create(model="absent", input="good")
        assert raised.value.code == "model_not_found"


def test_through_rays_gateway(engines):
    with on_cluster(engines[1], replicas=1, token=TOKEN.encode()) as cluster:
        check_a_whole_server(cluster.addresses["http"])


@pytest.mark.slow
def test_over_mutual_tls(engines, tls, tmp_path):
    def secure_client(issuer):
        context = ssl.create_default_context(cafile=tls.authority)
        if issuer:
            issuer.issue_cert("client").configure_cert(context)
        client = stock_client(address, verify=context)
        return client.with_options(base_url=f"https://{address}/v1", max_retries=0)

    (authority := trustme.CA()).cert_pem.write_to_path(clients := tmp_path / "clients.pem")
    with serving(engines[1], tls_cert=tls.cert, tls_key=tls.key, tls_client_ca=clients) as server:
        address = server.addresses["http"]
        for stranger in None, trustme.CA():
            with secure_client(stranger) as client, pytest.raises(openai.APIConnectionError):
                client.embeddings.create(model="m", input="good")
        with secure_client(authority) as client:
            reply = client.embeddings.create(model="m", input=TEXTS)
    np.testing.assert_allclose(vectors(reply), expected(TEXTS), atol=1e-5)


@pytest.mark.slow
def test_with_workers(engines):
    with serving(engines[1], workers=2) as server:
        check_a_whole_server(server.addresses["http"])


SENTENCES = [
    "Yes.",
    "The harbor was empty by the time the fog lifted.",
    "A compiler turns source code into instructions that a processor can run, and reports the mistakes that it finds.",
    "今天的天气很好，我们去公园散步吧。",  # noqa: RUF001
    "ذهبت إلى السوق لشراء الخبز والفاكهة",
    "मुझे सुबह चाय पीना और अखबार पढ़ना पसंद है",
    "Поезд опоздал на сорок минут из-за снегопада.",
    "See you at the party 🎉🥳 👩‍👩‍👧 naïve café",
]


@pytest.mark.slow
def test_real_minilm_gives_each_text_its_own_vector_whatever_it_is_batched_with(tmp_path):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    source, path = real_model("minilm"), hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    delay = "dynamic_batching { max_queue_delay_microseconds: 200000 }"  # Batches form however slow the clients are.
    put_model(tmp_path / "minilm", build(source, tokenizer=path, postprocess="embedding"), config=delay)
    uncut = json.loads(Path(path).read_bytes()) | {"padding": None, "truncation": None}
    tokenizer = Tokenizer.from_str(json.dumps(uncut))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    rng, session, alone, lengths = random.Random(0), onnxruntime.InferenceSession(source), {}, {}
    for text in (*SENTENCES, *(" ".join(rng.sample(SENTENCES, rng.randint(2, 7))) for _ in range(24))):
        ids = np.array([tokenizer.encode(text).ids])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        alone[text], lengths[text] = unit(session.run(None, inputs)[0][0].mean(0)), ids.size
    assert max(lengths.values()) > 128  # This tokenizer.json would cut a text there.
    requests = [rng.sample(list(alone), rng.choice([1, 1, 1, 3])) for _ in range(64)]

    def least_cosine(texts):
        reply = client.embeddings.create(model="minilm", input=texts, dimensions=384)
        assert reply.usage.total_tokens == sum(lengths[text] for text in texts)
        return min(vector @ alone[text] for text, vector in zip(texts, unit(vectors(reply)), strict=True))

    with serving(tmp_path / "minilm") as server, stock_client(server.addresses["http"]) as client:
        with ThreadPoolExecutor(16) as pool:
            cosine = min(pool.map(least_cosine, requests))
        (counts,) = ask_http(server.addresses["http"], "GET", "/v2/models/minilm/stats")[1]["model_stats"]
    print(f"least cosine {cosine:.8f}; {counts['inference_count']} texts in {counts['execution_count']} runs")
    assert cosine > 0.9999
    assert counts["inference_count"] == sum(map(len, requests)) and counts["execution_count"] < len(requests)
