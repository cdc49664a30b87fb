"""Show by running a text model that neither padding nor the other rows of a batch change a text's answer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from trtserve.core.errors import ExecutionError, InputError, ModelError, UnavailableError
from trtserve.core.info import Batching, EngineInfo
from trtserve.core.option_names import option
from trtserve.core.tensors import Array, Arrays
from trtserve.data.dataset import Request
from trtserve.data.origin import Origin
from trtserve.precision.probe import TensorProbe
from trtserve.processing.pipeline import raw_outputs
from trtserve.processing.preprocessors.text import TextTokenizer
from trtserve.processing.preprocessors.tokens import Tokens, padded, split_texts

Run = Callable[[Arrays], Arrays]

_TEXTS = ("a", "The cat sat on the mat.", "Why did 7 of those 12 very old dogs run away from the station last night?")
_PADDED_LENGTH = 67
_LONGEST = 1024  # Well past the usual windows of local attention. The check's cost grows with its square.
_ROUNDING = 1e-3  # A relative error. FP32's rounding gives about 1e-6, and a mask that is ignored 0.1 or more.
_LOW_PRECISION_ROUNDING = 1e-2  # It is a cosine of 0.99995.


def probe_runner(open_probe: Callable[[list[str]], TensorProbe], info: EngineInfo) -> Run:
    """A function that runs a graph in ONNX Runtime. It opens the session at its first call."""
    names = [spec.name for spec in info.outputs]
    probe = cache(partial(open_probe, names))

    def run(inputs: Arrays) -> Arrays:
        if len(probe().names) < len(set(names)):
            raise UnavailableError("the model does not run on the CPU")
        return probe().run(Request(inputs, (Origin("a short text"),)))

    return run


def with_source_checked(info: EngineInfo, declared: EngineInfo, run: Run, tokenizer: TextTokenizer) -> EngineInfo:
    """Find the token axes, and whether texts may be padded. `declared` has the shapes that `run` takes."""
    assert info.text is not None
    fixed_length = declared.shape_ranges[info.text.ids_input].min[1]
    try:
        check = _Check(declared, run, tokenizer)
        token_axes = check.token_axes()
        why = None if fixed_length > 1 else check.why_unpadded(token_axes)
    except (ExecutionError, InputError, UnavailableError) as error:
        token_axes, why = {}, None if fixed_length > 1 else f"padding could not be checked, because {error}"
    info = replace(info, text=replace(info.text, token_axes=token_axes))
    if fixed_length > 1:
        note = f"the model takes only {fixed_length} tokens, so every text is padded to that"
        if info.text is None or info.text.mask_input is not None:
            return replace(info, notes=(*info.notes, note))
        return replace(info, warnings=(*info.warnings, f"{note}, and it has no mask to keep that out of its answer"))
    if why and (least := info.shape_ranges[declared.inputs[0].name].min[1]) > 1:
        raise InputError(
            f"the shapes would pad every text to at least {least} tokens, but {why}: "
            f"leave the shape options out, or give {option('min_shapes')} a length of 1"
        )
    return _unpadded(info, why)


def with_engine_checked(info: EngineInfo, run: Run, tokenizer: TextTokenizer) -> EngineInfo:
    """Repeat the check in the precision that was built, and try other rows beside a text."""
    text = info.text
    assert text is not None
    try:
        check = _Check(info, run, tokenizer)
        if info.max_batch > 1 and (change := check.change_by_neighbors()):
            reason = f"the other texts of a batch {change}"
            info = replace(info, batching=Batching(False, reason), notes=(*info.notes, f"texts run singly: {reason}"))
        why = None if text.why_unpadded else check.why_unpadded(text.token_axes)
    except (ExecutionError, InputError, UnavailableError) as error:
        why = None if text.why_unpadded else f"padding could not be checked, because {error}"
    return _unpadded(info, why and f"in {info.precision.upper()}, {why}")


def _unpadded(info: EngineInfo, why: str | None) -> EngineInfo:
    if why is None or info.text is None:
        return info
    note = f"texts are not padded, so different lengths never share a batch: {why}"
    return replace(info, text=replace(info.text, why_unpadded=why), notes=(*info.notes, note))


class _Check:
    """Outputs have the names that a request knows them by."""

    def __init__(self, info: EngineInfo, run: Run, tokenizer: TextTokenizer) -> None:
        assert info.text is not None
        self._info, self._text, self._run = info, info.text, run
        self._min_rows, self._min_length = info.shape_ranges[info.text.ids_input].min
        self._length = max(self._min_length, min(_PADDED_LENGTH, info.text.max_tokens))
        self._rows = tokenizer.tokenize(_TEXTS, truncate=True)
        self._trials = [(row, self._length) for row in self._rows]
        if (longest := min(_LONGEST, info.text.max_tokens)) > self._length:
            # Padding that lies outside every token's window may become NaN, and some models change with the length.
            half = longest // 2 + 1
            long = Tokens(*(np.resize(each, half).tolist() for each in self._rows[-1]))
            self._trials += [(self._rows[1], longest), (long, longest)]
        self._tolerance = _ROUNDING if info.precision == "fp32" else _LOW_PRECISION_ROUNDING
        shown = raw_outputs(info) or info.outputs
        self._names = {own.name: each.name for own, each in zip(info.outputs, shown, strict=True)}

    def token_axes(self) -> dict[str, tuple[int, ...]]:
        row, found = self._rows[0], dict[str, tuple[int, ...]]()
        short, long = self._outputs([row]), self._outputs([row], self._length)
        for name, array in long.items():
            if self._min_length > 1:  # With one length to go by, only a vector for each token is recognized.
                found[name] = (1,) if array.ndim > 2 and array.shape[1] == self._length else ()
            else:
                sizes = enumerate(zip(short[name].shape, array.shape, strict=False))
                found[name] = tuple(axis for axis, pair in sizes if len(row.ids) == pair[0] < pair[1] == self._length)
            if array.shape[:1] != (self._min_rows,):
                raise ModelError(
                    f"output {name!r} is {list(array.shape)} for {self._min_rows} text(s), so it cannot be divided "
                    "among texts: export the model with the batch as the first axis of every output"
                )
        return {name: axes for name, axes in found.items() if axes}

    def why_unpadded(self, token_axes: dict[str, tuple[int, ...]]) -> str | None:
        if self._min_length >= self._trials[-1][1]:
            return None
        if self._text.mask_input is None:
            return "the model has no attention mask"
        info = replace(self._info, text=replace(self._text, token_axes=token_axes))
        alone, with_padding = list[Arrays](), list[Arrays]()
        for row, padded_length in self._trials:
            for answers, length in ((alone, 0), (with_padding, padded_length)):
                answers.append(split_texts(info, self._outputs([row], length), [len(row.ids)])[0])
        change = self._change(alone, with_padding)
        return change and f"masked padding tokens {change}"

    def change_by_neighbors(self) -> str | None:
        """Both batches have one shape, so that a backend chooses the same kernels."""
        first = [
            [{name: array[:1] for name, array in self._outputs(rows, self._length).items()} for rows in batches]
            for batches in ([[row, row] for row in self._rows], zip(self._rows, reversed(self._rows), strict=True))
        ]
        return self._change(*first)

    def _outputs(self, rows: Sequence[Tokens], length: int = 0) -> dict[str, Array]:
        outputs = self._run(dict(padded(self._info, rows, length)))
        return {shown: np.array(outputs[name]) for name, shown in self._names.items()}

    def _change(self, expected: Sequence[Arrays], found: Sequence[Arrays]) -> str | None:
        """Describe the first output that differs by more than rounding."""
        for name in expected[0]:
            pairs = [(one[name], other[name]) for one, other in zip(expected, found, strict=True)]
            if any(one.shape != other.shape for one, other in pairs):
                return f"change the shape of output {name!r}"
            if all(np.array_equal(*pair) for pair in pairs):
                continue
            if pairs[0][0].dtype.kind in "biuOSU":
                return f"change output {name!r}"
            # The scale is that of all the texts, since one text's only logit may be near zero.
            scale = max(_magnitude(one) for one, _ in pairs) or 1
            error = np.max([_magnitude(one.astype(np.float64) - other) for one, other in pairs]) / scale
            if not error <= self._tolerance:
                return f"change output {name!r}" + (f" by {error:.1%}" if np.isfinite(error) else " to NaN or infinity")
        return None


def _magnitude(array: Array) -> float:
    return float(np.linalg.norm(array.astype(np.float64)) / np.sqrt(max(array.size, 1)))
