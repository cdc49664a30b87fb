import json

import numpy as np
import pytest

from tests.support import build, f32, floats, model, reference, run
from tests.text_models import TEXTS, VOCABULARY, encoder, tensors, text_engine, unit, write_tokenizer
from trtserve import Builder, BuilderConfig, InputError
from trtserve.processing.preprocessors.base import Preprocessed

slow = pytest.mark.slow
PAIRS = [("the cat", "good dog ."), ("кот", "the very bad cat sat")]
TABLE = floats(len(VOCABULARY), 4)
NODES = {
    "last_hidden_state": ("N,T,4", "Gather(table, input_ids)"),
    "token_embeddings": ("N,T,4", "Gather(table, input_ids)"),
    "output_0": ("N,T,4", "Gather(table, input_ids)"),
    "pooler_output": ("N,4", "Tanh(first)"),
    "output_1": ("N,4", "Tanh(first)"),
    "sentence_embedding": ("N,4", "Neg(first)"),
    "logits": ("N,4", "Abs(first)"),
    "time_first": ("T,N,4", "Transpose<perm=[1,0,2]>(states)"),
}


def lookup(*outputs):
    """A model that gives each token its row of TABLE, under these names."""
    declared = ", ".join(f"float[{NODES[name][0]}] {name}" for name in outputs)
    body = "\n".join(f"{name} = {NODES[name][1]}" for name in outputs)
    start = "states = Gather(table, input_ids)\n first = Gather<axis=1>(states, one)\n"
    return model(f"(int64[N,T] input_ids) => ({declared}) {{ {start} {body} }}", table=TABLE, one=1)


def write_files(folder, files):
    for name, document in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(document if isinstance(document, str) else json.dumps(document))


def modules(*kinds):
    return [{"path": f"{n}_{kind}", "type": f"sentence_transformers.models.{kind}"} for n, kind in enumerate(kinds)]


def pooled_by(**settings):
    return {"modules.json": modules("Transformer", "Pooling", "Normalize"), "1_Pooling/config.json": settings}


def raw(source, texts):
    return [next(iter(reference(source, **tensors(text)).values()))[0] for text in texts]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return text_engine(tmp_path_factory.mktemp("embedder"), postprocess="embedding")


def test_an_embedding_is_the_unit_mean_of_a_texts_own_tokens(embedder):
    expected = unit(np.array([states.mean(axis=0) for states in raw(encoder(), TEXTS)]))
    np.testing.assert_allclose(run(embedder, text=TEXTS)["embedding"], expected, atol=1e-6)
    assert [(spec.name, spec.dtype, spec.shape) for spec in embedder.outputs] == [("embedding", "float32", (-1, 8))]
    padded = {name: np.pad(row, ((0, 0), (0, 5))) for name, row in tensors(TEXTS[0]).items()}
    np.testing.assert_allclose(run(embedder, **padded)["embedding"], expected[:1], atol=1e-6)


def test_pooling_survives_nan_in_the_padding_fp16_sums_and_zero_vectors(embedder):
    states = np.full((3, 4, 8), np.nan, np.float16)
    states[0, :3], states[1, :2] = 60_000, 0
    mask = np.array([[1, 1, 1, 0], [1, 1, 0, 0], [0, 0, 0, 0]])
    tensors = {"input_ids": mask, "attention_mask": mask}
    for inputs in (tensors, Preprocessed(tensors, [3, 2, 0])):
        found = embedder._loaded.postprocessor.postprocess({"last_hidden_state": states}, inputs)
        assert found["embedding"].dtype == np.float32
        np.testing.assert_allclose(found["embedding"], [[8**-0.5] * 8, [0] * 8, [0] * 8], rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda rows: rows[0]),
        pytest.param({"pooling_mode_max_tokens": True}, lambda rows: rows.max(axis=0), marks=slow),
        pytest.param({"pooling_mode": "lasttoken"}, lambda rows: rows[-1], marks=slow),
    ],
)
def test_the_files_of_sentence_transformers_decide_the_pooling(tmp_path, settings, pool):
    write_files(tmp_path, pooled_by(**settings))
    engine = text_engine(tmp_path, postprocess="embedding,normalize=false")
    np.testing.assert_allclose(run(engine, text=TEXTS)["embedding"], [*map(pool, raw(encoder(), TEXTS))], atol=1e-6)
    assert any("as 1_Pooling/config.json says" in note for note in engine.info.notes)


@slow
def test_the_files_are_found_in_hugging_faces_cache_and_a_rebuild_needs_none(tmp_path):
    snapshot, blob = tmp_path / "snapshot", write_tokenizer(tmp_path / "blobs")
    write_files(snapshot, pooled_by(pooling_mode="cls"))
    (snapshot / "onnx").mkdir()
    (snapshot / "onnx/tokenizer.json").symlink_to(blob)
    engine = build(encoder(), tokenizer=snapshot / "onnx/tokenizer.json", postprocess="embedding")
    engine.save(tmp_path / "a.engine")
    snapshot.rename(tmp_path / "gone")
    for option, normalize in ((None, "true"), ("embedding", "true"), ("normalize=false", "false")):
        rebuilt = Builder().rebuild(tmp_path / "a.engine", BuilderConfig(postprocess=option))
        assert rebuilt.info.postprocess == f"embedding,pooling=cls,normalize={normalize},output=last_hidden_state"
    again = BuilderConfig(tokenizer=blob, postprocess="embedding")
    assert "pooling=mean" in Builder().rebuild(tmp_path / "a.engine", again).info.postprocess


def test_a_rebuild_does_not_guess_what_the_files_said(tmp_path):
    text_engine(tmp_path).save(tmp_path / "a.engine")
    with pytest.raises(InputError, match="give `tokenizer` again"):
        Builder().rebuild(tmp_path / "a.engine", BuilderConfig(postprocess="embedding,pooling=mean"))


SETTINGS = "config_sentence_transformers.json"
PROMPTS = {"prompts": {"query": "good ? ", "passage": "bad "}, "default_prompt_name": "query"}


@slow
def test_what_is_not_done_as_in_sentence_transformers_is_named(tmp_path):
    files = pooled_by(pooling_mode="cls") | {"modules.json": modules("Transformer", "Pooling")}
    write_files(tmp_path, files | {SETTINGS: {"prompts": {"query": "query: ", "other": ""}}})
    info = text_engine(tmp_path, postprocess="embedding,pooling=mean").info
    assert "pooling=mean" in info.postprocess
    for words in ("the model's own is cls", "prompts 'query' and no default", "has no Normalize"):
        assert words in " ".join(info.warnings + info.notes)


@pytest.mark.parametrize(
    ("option", "prefix", "width"),
    [
        ("", "good ? ", 5),
        pytest.param(",prompt=passage,dimensions=8", "bad ", 8, marks=slow),
        pytest.param(",prompt=none", "", 5, marks=slow),
        pytest.param(",prefix=cat%20", "cat ", 5, marks=slow),
    ],
)
def test_the_default_prompt_and_truncate_dim_apply_and_survive_a_rebuild(tmp_path, option, prefix, width):
    write_files(tmp_path, {SETTINGS: PROMPTS | {"truncate_dim": 5}})
    (engine := text_engine(tmp_path, postprocess=f"embedding{option}")).save(tmp_path / "a.engine")
    expected = unit(np.array([rows.mean(axis=0)[:width] for rows in raw(encoder(), [prefix + t for t in TEXTS])]))
    for each in (engine, Builder().rebuild(tmp_path / "a.engine")):
        np.testing.assert_allclose(run(each, text=TEXTS)["embedding"], expected, atol=1e-6)
        assert each.outputs[0].shape == (-1, width)


@pytest.mark.parametrize(
    ("outputs", "option", "expected"),
    [
        (("pooler_output", "last_hidden_state"), "", lambda rows: rows.mean(axis=0)),
        (("token_embeddings", "sentence_embedding"), "", lambda rows: -rows[1]),
        (("token_embeddings", "sentence_embedding"), ",pooling=cls", lambda rows: rows[0]),
        (("output_0", "output_1"), ",output=output_1", lambda rows: np.tanh(rows[1])),
    ],
)
def test_the_output_that_holds_the_embedding_is_chosen(tmp_path, outputs, option, expected):
    engine = text_engine(tmp_path, lookup(*outputs), max_tokens=16, postprocess=f"embedding{option}")
    vector = unit(expected(TABLE[tensors(TEXTS[0])["input_ids"][0]]))
    np.testing.assert_allclose(run(engine, text=TEXTS[0])["embedding"], [vector], atol=1e-6)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


@pytest.mark.parametrize(
    ("classes", "problem", "activation"),
    [
        (3, None, softmax),
        (3, "multi_label_classification", sigmoid),
        pytest.param(1, None, sigmoid, marks=slow),
        pytest.param(1, "regression", f32, marks=slow),
    ],
)
def test_a_classifier_scores_as_transformers_does(tmp_path, classes, problem, activation):
    names, source = ["négatif", "neutral", "positive"][:classes], encoder("logits", classes)
    write_files(tmp_path, {"config.json": {"id2label": dict(enumerate(names)), "problem_type": problem}})
    found = run(text_engine(tmp_path, source, postprocess="classify"), text=PAIRS)
    scores = activation(np.array(raw(source, PAIRS)))
    np.testing.assert_allclose(found["scores"], scores, atol=1e-6)
    np.testing.assert_allclose(found["score"], scores.max(axis=1, keepdims=True), atol=1e-6)
    assert found["label"].tolist() == [[names[index]] for index in scores.argmax(axis=1)]


def test_a_models_own_softmax_is_not_applied_twice_and_nan_has_no_label(tmp_path):
    source = encoder("logits", products="MatMul(pooled, class_weights)", logits="Softmax(products)")
    engine = text_engine(tmp_path, source, postprocess="classify", class_names=["a", "b", "c"])
    np.testing.assert_allclose(run(engine, text=TEXTS)["scores"], raw(source, TEXTS), atol=1e-6)
    found = engine._loaded.postprocessor.postprocess({"logits": f32([[np.nan, 0, 0], [0, 0, 1]])}, {})
    assert found["label"].tolist() == [[""], ["c"]]


IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.mark.parametrize(
    ("files", "activation"),
    [
        ({}, sigmoid),
        ({"config.json": {"sbert_ce_default_activation_function": IDENTITY}}, f32),
        pytest.param({"config.json": {"sentence_transformers": {"activation_fn": IDENTITY}}}, f32, marks=slow),
        pytest.param({SETTINGS: {"activation_fn": IDENTITY}}, f32, marks=slow),
    ],
)
def test_a_reranker_scores_as_cross_encoder_does(tmp_path, files, activation):
    write_files(tmp_path, files)
    engine = text_engine(tmp_path, source := encoder("logits", 1), postprocess="rerank")
    np.testing.assert_allclose(run(engine, text=PAIRS)["score"], activation(np.array(raw(source, PAIRS))), atol=1e-6)


STATES = ("last_hidden_state",)


@pytest.mark.parametrize(
    ("outputs", "option", "files", "message"),
    [
        (("pooler_output",), "embedding", {}, "only 'pooler_output'.*output=pooler_output"),
        (("output_0", "output_1"), "embedding", {}, "any of the outputs 'output_0', 'output_1'.*output=output_0"),
        (("time_first",), "embedding", {}, r"'time_first' \[7, 2, 4\]"),
        (STATES, "embedding,output=states", {}, "named 'states'.*name 'last_hidden_state'"),
        (STATES, "embedding,pooling=sum", {}, "'sum', expected mean or cls"),
        (STATES, "embedding", pooled_by(pooling_mode="weightedmean"), "the pooling 'weightedmean'"),
        (STATES, "embedding", pooled_by(pooling_mode=["cls", "mean"]), r"the pooling 'cls\+mean'"),
        (STATES, "embedding", {"modules.json": modules("Transformer", "Pooling", "Dense")}, "the module 'Dense'"),
        (STATES, "embedding", {"modules.json": modules("Transformer", "Pooling")}, "that file is missing"),
        (STATES, "embedding", {"modules.json": "[{"}, "modules.json.* is not JSON"),
        (STATES, "embedding", pooled_by(include_prompt=False), "turns include_prompt off"),
        (STATES, "embedding,prompt=querry", {SETTINGS: PROMPTS}, "no prompt 'querry'.*'query', 'passage'"),
        (STATES, "embedding,dimensions=5", {}, "over the 4 values"),
        (STATES, "embedding,dimensions=0", {}, "a number above 0"),
        (STATES, "classify", {}, "one row of scores"),
        ((*STATES, "pooler_output"), "classify", {}, "only 'pooler_output'"),
        (STATES, "yolov8", {}, "takes text"),
        (("logits",), "classify", {"config.json": {"id2label": {"0": "a", "1": "b"}}}, "2 names.*4 classes"),
        (("logits",), "rerank", {}, "4 values for each pair"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(tmp_path, outputs, option, files, message):
    write_files(tmp_path, files)
    with pytest.raises(InputError, match=message):
        text_engine(tmp_path, lookup(*outputs), max_tokens=16, postprocess=option)


@slow
def test_a_rerankers_default_prompt_is_refused(tmp_path):
    write_files(tmp_path, {SETTINGS: PROMPTS})
    with pytest.raises(InputError, match="rerank,prompt=none"):
        text_engine(tmp_path, encoder("logits", 1), postprocess="rerank")
    assert text_engine(tmp_path, encoder("logits", 1), postprocess="rerank,prompt=none").outputs[0].name == "score"


def test_a_head_needs_a_tokenizer():
    with pytest.raises(InputError, match="give tokenizer="):
        build(lookup(*STATES), postprocess="embedding")
