"""Texts as the data of calibration, validation, `run` and `profile`."""

from dataclasses import replace

import numpy as np
import pytest

import trtserve
from tests.support import run, save, serving
from tests.text_models import TEXTS, VOCABULARY, WORDS, encoder, text_engine, write_tokenizer
from trtserve import InputError
from trtserve.core.progress import BuildLog
from trtserve.data.dataset import Dataset
from trtserve.data.generate import generate_inputs
from trtserve.data.texts import texts_in
from trtserve.precision.accuracy.text_answers import text_answers

NAMES = ["bad", "fair", "good"]


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """The paths of an engine for each head."""
    folder = tmp_path_factory.mktemp("engines")
    text_engine(folder, postprocess="embedding").save(folder / "embedding.engine")
    text_engine(folder, encoder("logits"), postprocess="classify", class_names=NAMES).save(folder / "classify.engine")
    text_engine(folder, encoder("logits", 1), postprocess="rerank").save(folder / "rerank.engine")
    return {path.stem: path for path in folder.glob("*.engine")}


@pytest.fixture(scope="module")
def infos(engines):
    return {kind: trtserve.Engine.load(path).info for kind, path in engines.items()}


def written(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    ("kind", "content", "expected"),
    [
        ("embedding", "\ufeff猫\r\n\r\n  a\u2028b \r\n\ufeffc\td\r\n\x1a", {1: "猫", 3: "a\u2028b", 4: "c\td"}),
        ("embedding", "猫 cat\rdog".encode("utf-16"), {1: "猫 cat", 2: "dog"}),
        ("classify", '"say ""no"""\t\n"No," I said "no"', {1: 'say "no"', 2: '"No," I said "no"'}),
        ("rerank", '"a"\t"b, c"\n', {1: ("a", "b, c")}),
        ("classify", "a\tb\t\n\t\t\nc \t d\n", {1: ("a", "b"), 3: ("c", "d")}),
    ],
)
def test_a_file_is_read_as_people_save_it(infos, tmp_path, kind, content, expected):
    samples = texts_in(written(tmp_path / "a.txt", content), infos[kind])
    assert {origin.line: text for origin, text in samples} == expected


@pytest.mark.parametrize(
    ("kind", "name", "content", "message"),
    [
        ("rerank", "a.txt", "a\tb\n\nc d\n", "line 3: .* a reranker takes pairs"),
        ("classify", "a.txt", "a\tb\nc\td\te\n", r"line 2: there are 3 text\(s\)"),
        ("classify", "a.tsv", "sentence\tlabel\ngood\t1\nbad\t0\n", "second column .* only numbers"),
        ("embedding", "a.tsv", "a\tb\nc\td\n", "every line .* has a tab"),
        ("embedding", "a.jsonl", '{"text": "a"}\n', "is a .jsonl file"),
        ("embedding", "a.txt", " \n\n", "holds no text"),
        ("embedding", "a.txt", b"good\n\0\1\2\xff", "line 2: this is not text"),
        ("embedding", "a.txt", "good\n\n" + "cat " * 40, "line 3: the text has 42 tokens.* 32: shorten it, or build"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(infos, tmp_path, kind, name, content, message):
    with pytest.raises(InputError, match=message):
        Dataset(written(tmp_path / name, content), infos[kind], BuildLog())


def test_a_folders_texts_are_read_unless_it_holds_arrays(infos, tmp_path):
    written(tmp_path / "b.txt", "dog")
    written(tmp_path / "a.tsv", "cat")
    written(tmp_path / "README.md", "about")
    assert [text for _, text in texts_in(tmp_path, infos["embedding"])] == ["cat", "dog"]
    np.savez(tmp_path / "c.npz", input_ids=[1])
    assert texts_in(tmp_path, infos["embedding"]) is None


def test_an_int8_embedder_is_measured_by_its_embeddings(engines, tmp_path):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS, size)) for size in random.integers(1, 20, 24)]
    file = written(tmp_path / "texts.txt", "\n".join(texts))
    engine = text_engine(tmp_path, postprocess="embedding", int8=True, calib=file)
    assert {(each.worst_output, each.agreement) for each in engine.info.evidence} == {("embedding", None)}
    exact, found = (run(each, text=texts)["embedding"] for each in (trtserve.Engine.load(engines["embedding"]), engine))
    result = trtserve.validate(engine, texts)
    assert result.samples == 24
    assert result.relative_error == pytest.approx(np.linalg.norm(found - exact) / np.linalg.norm(exact), rel=0.05)
    assert 1 > result.cosine == pytest.approx(np.mean(np.sum(exact * found, axis=1)), abs=1e-5)


def test_padding_and_filler_rows_are_never_compared(tmp_path):
    info = text_engine(tmp_path, encoder(shape="2,16")).info
    (request,) = Dataset(["bad dog"], info, BuildLog())
    states = np.arange(2 * 16 * 8.0).reshape(2, 16, 8)
    answers = text_answers(info, {"last_hidden_state": states}, request)
    np.testing.assert_array_equal(answers["last_hidden_state"], states[:1, :4])


def test_a_classifiers_labels_are_names_or_indices(engines, cli, tmp_path):
    engine = trtserve.Engine.load(engines["classify"])
    first, second, *others = run(engine, text=TEXTS)["label"].ravel()
    labels = [str((NAMES.index(first) + 1) % 3), str(NAMES.index(second)), *others]
    result = trtserve.validate(engine, TEXTS, labels=written(tmp_path / "labels.txt", "\n".join(labels)))
    assert (result.accuracy, result.agreement) == (0.8, 1)
    assert (len(result.confusion), result.class_names) == (3, tuple(NAMES))
    data = written(tmp_path / "texts.txt", "\n".join(TEXTS))
    matrix = cli("validate", engines["classify"], "--data", data, "--labels", tmp_path / "labels.txt").out.split(
        "Class"
    )
    assert [line.split()[-1] for line in matrix[1].splitlines()[1:4]] == NAMES
    for content, message in [("good", "none for sample 1"), ("0\n" * 6, "6 labels for 5"), ("0\nfine", "line 2")]:
        with pytest.raises(InputError, match=message):
            trtserve.validate(engine, TEXTS, labels=written(tmp_path / "labels.txt", content))


def test_run_gives_each_line_its_result(engines, cli, tmp_path):
    texts = TEXTS * 8
    file = written(tmp_path / "a.txt", "\n\n".join(texts))
    expected = run(trtserve.Engine.load(engines["classify"]), text=texts)
    found = cli("run", engines["classify"], "--input", file, "--json", "-o", "out.npz").json["texts"]
    assert [(each["text"], each["line"]) for each in found] == list(zip(texts, range(1, 80, 2), strict=True))
    assert [[each["label"]] for each in found] == expected["label"].tolist()
    np.testing.assert_allclose(np.load("out.npz")["scores"], expected["scores"], atol=1e-6)
    score = run(trtserve.Engine.load(engines["rerank"]), text=[("cat", "dog")])["score"].item()
    assert f"{score:.4f}  cat | dog" in cli("run", engines["rerank"], "--query", "cat", "--text", "dog").out
    assert "add --query" in cli("run", engines["rerank"], "--text", "dog").refusal


def test_run_and_profile_take_a_model_with_its_tokenizer(engines, cli, tmp_path):
    given = save(tmp_path / "model.onnx", encoder()), "--tokenizer", write_tokenizer(tmp_path)
    (found,) = cli("run", *given, "--postprocess", "embedding", "--text", "good", "--json").json["texts"]
    expected = run(trtserve.Engine.load(engines["embedding"]), text="good")["embedding"]
    np.testing.assert_allclose([found["embedding"]], expected, atol=1e-6)
    assert cli("profile", *given, "--input", written(tmp_path / "a.txt", "good"), "--runs", 1, "--json").json["layers"]


def test_run_names_a_long_line_and_can_cut_it_on_a_server_too(engines, cli, tmp_path):
    file = written(tmp_path / "a.txt", "good\n" + "cat " * 40)
    expected = run(trtserve.Engine.load(engines["embedding"]), text=["good", "cat " * 30])["embedding"]
    with serving(engines["embedding"]) as server:
        for engine in (engines["embedding"], f"grpc://{server.address}/embedding"):
            refusal = " ".join(cli("run", engine, "--input", file).refusal.split())
            assert "a.txt, line 2: the text has 42 tokens" in refusal
            assert "add --truncate" in refusal
            found = cli("run", engine, "--input", file, "--truncate", "--json").json["texts"]
            np.testing.assert_allclose([each["embedding"] for each in found], expected, atol=1e-6)


def test_generated_inputs_are_tokens_and_profile_takes_texts(engines, infos, tmp_path):
    info = infos["embedding"]
    inputs = generate_inputs(replace(info, index_limits=info.index_limits | {"attention_mask": 2}), "input_ids:4x9")
    assert {array.shape for array in inputs.values()} == {(4, 9)}
    assert inputs["attention_mask"].all()
    assert 0 <= inputs["input_ids"].min() < inputs["input_ids"].max() < len(VOCABULARY)
    for given in (written(tmp_path / "a.txt", "\n".join(TEXTS)), {"text": TEXTS}, None):
        assert trtserve.profile(engines["embedding"], input=given, runs=1).layers
