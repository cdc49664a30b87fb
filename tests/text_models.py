"""A tiny transformer encoder and its tokenizer."""

import json
import re
import string

import numpy as np

from tests.support import build, f32, floats, model

POSITIONS, WIDTH = 32, 8
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
WORDS = ["the", "cat", "dog", "sat", "ran", "on", "mat", "good", "bad", "very", "кот", "собака", "猫", "犬", ".", "?"]
VOCABULARY = [*SPECIAL, *WORDS, *string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
TEXTS = ["the cat sat on the mat .", "good", "кот 猫 ?", "the very very bad dog ran on the very good mat", "bad dog"]
_CLS, _SEP = VOCABULARY.index("[CLS]"), VOCABULARY.index("[SEP]")


def write_tokenizer(folder, **changes):
    """Write BERT's kind of tokenizer.json, and return its path. Each of `WORDS` is one token."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    document = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": id, "content": token, "special": True, **flags} for id, token in enumerate(SPECIAL)],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", _CLS], "sep": ["[SEP]", _SEP]},
        "decoder": None,
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {token: id for id, token in enumerate(VOCABULARY)},
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "tokenizer.json").write_text(json.dumps(document | changes))
    return path


def tensors(text):
    """The inputs for one text or pair of `WORDS` with spaces between them, made without the tokenizer."""
    ids, type_ids = [_CLS], [0]
    for number, part in enumerate([text] if isinstance(text, str) else text):
        ids += [*map(VOCABULARY.index, part.split()), _SEP]
        type_ids += [number] * (len(ids) - len(type_ids))
    rows = {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": type_ids}
    return {name: np.array([row], np.int64) for name, row in rows.items()}


def encoder(head="tokens", classes=3, *, shape="batch,sequence", dtype="int64", inputs=None, **nodes):
    """One layer of masked attention, with seeded weights.

    Its output, by `head`: "tokens" gives `last_hidden_state` [N,T,8], "pooled" gives `pooled` [N,8], and "logits"
    gives `logits` [N,classes]. A keyword replaces the node of that name, and `inputs` the names of the inputs.
    """
    batch = shape.split(",")[0]
    output, output_shape = {
        "tokens": ("last_hidden_state", f"{shape},{WIDTH}"),
        "pooled": ("pooled", f"{batch},{WIDTH}"),
        "logits": ("logits", f"{batch},{classes}"),
    }[head]
    graph = {
        "words": "Gather(word_table, input_ids)",
        "sizes": "Shape(input_ids)",
        "length": "Gather(sizes, axis_1)",
        "positions": "Slice(all_positions, axis_0, length, axis_1)",
        "places": "Gather(position_table, positions)",
        "types": "Gather(type_table, token_type_ids)",
        "placed": "Add(words, places)",
        "embedded": "Add(placed, types)",
        "queries": "MatMul(embedded, query_weights)",
        "keys": "Transpose<perm=[0,2,1]>(embedded)",
        "scores": "MatMul(queries, keys)",
        "mask": "Cast<to=1>(attention_mask)",
        "hidden": "Sub(one, mask)",
        "penalty": "Mul(hidden, very_low)",
        "bias": "Unsqueeze(penalty, axis_1)",
        "masked": "Add(scores, bias)",
        "attention": "Softmax<axis=-1>(masked)",
        "mixed": "MatMul(attention, embedded)",
        "values": "MatMul(mixed, value_weights)",
        "summed": "Add(values, embedded)",
        "last_hidden_state": "Tanh(summed)",
        "pooled": "Gather<axis=1>(last_hidden_state, zero)",
        "logits": "MatMul(pooled, class_weights)",
    } | nodes
    weights = {
        "word_table": floats(len(VOCABULARY), WIDTH, seed=1) / 2,
        "position_table": floats(POSITIONS, WIDTH, seed=2) / 4,
        "type_table": floats(2, WIDTH, seed=3) / 4,
        "query_weights": floats(WIDTH, WIDTH, seed=4) / 4,
        "value_weights": floats(WIDTH, WIDTH, seed=5) / 2,
        "class_weights": floats(WIDTH, classes, seed=6),
        "all_positions": np.arange(POSITIONS)[None],
        "axis_0": [0],
        "axis_1": [1],
        "zero": 0,
        "one": f32(1),
        "very_low": f32(-10000),
    }
    lines, used = {}, set()

    def add(name):
        used.add(name)
        for results, node in graph.items():
            if name in results.split(", ") and results not in lines:
                for operand in re.findall(r"\w+", node.rpartition("(")[2]):
                    add(operand)
                lines[results] = f"{results} = {node}"

    add(output)
    names = inputs or [name for name in ("input_ids", "attention_mask", "token_type_ids") if name in used]
    declared, body = ", ".join(f"{dtype}[{shape}] {name}" for name in names), "\n".join(lines.values())
    constants = {name: value for name, value in weights.items() if name in used}
    return model(f"({declared}) => (float[{output_shape}] {output}) {{ {body} }}", **constants)


def text_engine(folder, source=None, **config):
    """An engine of `source`, by default `encoder()`, with the tokenizer, which is written to `folder`."""
    return build(encoder() if source is None else source, tokenizer=write_tokenizer(folder), **config)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
