"""trtexec's flags, from TensorRT 5 to 11, and what becomes of each."""

import math
from collections.abc import Sequence
from difflib import get_close_matches

from trtserve.core.errors import InputError

BUILD_VALUES = (
    *("minShapes", "optShapes", "maxShapes", "maxBatch", "calib", "precisionConstraints", "layerPrecisions"),
    *("layerOutputTypes", "builderOptimizationLevel", "memPoolSize", "workspace", "inputIOFormats", "outputIOFormats"),
    *("timingCacheFile", "hardwareCompatibilityLevel"),
)
BUILD_SWITCHES = ("fp16", "int8", "best", "stronglyTyped", "noTF32", "allowGPUFallback", "noBuilderCache")
RUN_VALUES = (
    *("loadInputs", "warmUp", "duration", "iterations", "avgRuns", "percentile", "infStreams", "idleTime"),
    *("exportTimes", "exportProfile", "exportOutput"),
)
RUN_SWITCHES = ("useCudaGraph", "noDataTransfers", "dumpProfile", "dumpOutput", "dumpRawBindingsToFile")
_VALUES = (
    *("onnx", "saveEngine", "loadEngine", "engine", "backend", "shapes", "batch", "device", "useDLACore", "plugins"),
    *("exportLayerInfo", "profilingVerbosity", *BUILD_VALUES, *RUN_VALUES),
)
_SWITCHES = ("skipInference", "verbose", "versionCompatible", "dumpLayerInfo", "help", *BUILD_SWITCHES, *RUN_SWITCHES)
_ALIASES = {
    "buildOnly": "skipInference",
    "streams": "infStreams",
    "vc": "versionCompatible",
    "nvtxMode": "profilingVerbosity",
    "staticPlugins": "plugins",
    "dynamicPlugins": "plugins",
}
# They ask for what happens anyway. Some do only with this value.
_ALREADY_SO = (
    *("explicitBatch", "explicitPrecision", "separateProfileRun", "exposeDMA", "threads", "noCudaGraph", "noSpinWait"),
    *("includeDataTransfers", "sparsity=disable", "profile=0", "useProfile=0", "calibProfile=0", "useRuntime=full"),
    "runtimePlatform=SameAsBuild",
)
_NO_EFFECT = {
    "a model gets that precision only from its own types": ("bf16", "fp8", "int4"),
    "the CUDA driver chooses how to wait": ("useSpinWait",),
    "no calibration runs here": ("minShapesCalib", "optShapesCalib", "maxShapesCalib"),
    "TensorRT's own default is kept": (
        *("sparsity", "tacticSources", "maxAuxStreams", "avgTiming", "minTiming", "heuristic", "maxTactics", "preview"),
        *("tilingOptimizationLevel", "l2LimitForTiling", "directIO", "noCompilationCache", "errorOnTimingCacheMiss"),
        *("pi", "pluginInstanceNorm", "ni", "nativeInstanceNorm", "strictTypes", "adjustForDLA", "monitorMemory"),
        *("persistentCacheRatio", "allocationStrategy", "useManagedMemory", "asyncFileReader", "tempdir"),
        *("tempfileControls", "ignoreParsedPluginLibs", "distributiveIndependence", "excludeLeanRuntime"),
    ),
    "this command has no such step": (
        *("sleepTime", "timeDeserialize", "timeRefit", "dumpRefit", "dumpOptimizationProfile", "dumpKernelText"),
        "reportCapabilityDLA",
    ),
}
# To go on without one of these would make another engine than the script counts on.
_REFUSED = {
    "Caffe and UFF models are gone from TensorRT. Convert the model, and give --onnx": (
        *("deploy", "model", "output", "uff", "uffInput", "uffNHWC"),
    ),
    "an engine here has one optimization profile. Give one range of shapes": ("profile", "useProfile", "calibProfile"),
    "use trtexec itself for that. `trtserve` can load the plan that it saves": (
        *("safe", "restricted", "consistency", "safetyPlugins", "buildDLAStandalone", "layerDeviceTypes", "refit"),
        *("refitFromOnnx", "stripWeights", "stripAllWeights", "weightless", "allowWeightStreaming", "useRuntime"),
        *("weightStreamingBudget", "leanDLLPath", "setPluginsToSerialize", "runtimePlatform", "remoteAutoTuningConfig"),
        *("uint8AsymmetricQuantizationDLA", "markDebug", "markUnfusedTensorsAsDebugTensors", "saveDebugTensors"),
        "saveAllDebugTensors",
    ),
    "`trtserve inspect` tells that": ("getPlanVersionOnly",),
    "`trtserve validate` compares outputs": ("loadRefOutputs", "refPair", "accuracyThreshold", "atol", "rtol"),
}


class Flags:
    """By their names in TensorRT 10, without the dashes."""

    def __init__(self, words: Sequence[str]) -> None:
        self._given: dict[str, list[str]] = {}
        self.warnings: list[str] = []
        for word in words:
            self._add({"-v": "--verbose", "-h": "--help"}.get(word, word))
        if "engine" in self._given:  # In TensorRT 5, it was written if there was a model, and else read.
            newer = "saveEngine" if "onnx" in self._given else "loadEngine"
            self.warnings += self.without_effect(["engine"], f"--{newer} replaces it") if newer in self else []
            self._given.setdefault(newer, self._given["engine"])
        for name, values in self._given.items():
            if len(set(values)) > 1 and name != "plugins":
                self.warnings.append(f"--{name} is given more than once, and only the last counts")

    def _add(self, word: str) -> None:
        spelled, equals, value = word.removeprefix("--").partition("=")
        name = _ALIASES.get(spelled, spelled)
        if not word.startswith("--"):
            raise InputError(f"{word!r} is no flag: write each as --name or --name=value, as for trtexec")
        if name in _VALUES and not value:
            raise InputError(f"--{spelled} has no value: write --{spelled}=VALUE")
        if name in _SWITCHES and equals:
            self.warnings.append(f"--{spelled} takes no value, so {word} turns it on, as in trtexec")
        if name in (*_VALUES, *_SWITCHES):
            self._given.setdefault(name, []).append(value if name in _VALUES else "")
        elif name in _ALREADY_SO or word[2:] in _ALREADY_SO:
            self.warnings.append(f"{word} is not needed: that is how this command works")
        elif reason := next((reason for reason, names in _NO_EFFECT.items() if name in names), None):
            self.warnings.append(f"{word} has no effect: {reason}")
        elif remedy := next((remedy for remedy, names in _REFUSED.items() if name in names), None):
            raise InputError(f"{word} is not supported: {remedy}")
        else:
            near = get_close_matches(name, (*_VALUES, *_SWITCHES, *_ALIASES), 1)
            raise InputError(f"Unknown option: {word}. {f'Did you mean --{near[0]}?' if near else 'See --help'}")

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def text(self, name: str, usual: str = "") -> str:
        return self._given.get(name, [usual])[-1]

    def every(self, name: str) -> list[str]:
        return self._given.get(name, [])

    def choice(self, name: str, *known: str) -> str:
        """The first is the default."""
        if (value := self.text(name, known[0])) not in known:
            raise InputError(f"--{name} is {value!r}, expected one of {', '.join(known)}")
        return value

    def number(self, name: str, usual: float, least: float, most: float) -> float:
        return _number(name, self.text(name), least, most) if name in self else usual

    def whole(self, name: str, least: int, most: int) -> int | None:
        if name in self and not (number := _number(name, self.text(name), least, most)).is_integer():
            raise InputError(f"--{name} is {self.text(name)!r}, expected a whole number")
        return int(number) if name in self else None

    def percentiles(self) -> list[float]:
        return [_number("percentile", each, 0, 100) for each in self.text("percentile", "90,95,99").split(",")]

    def without_effect(self, names: Sequence[str], reason: str) -> list[str]:
        return [f"--{name} has no effect: {reason}" for name in names if name in self]


def _number(name: str, text: str, least: float, most: float) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not least <= number <= most:
        raise InputError(f"--{name} is {text!r}, expected a number from {least:,} to {most:,}")
    return number


def help_lines() -> list[str]:
    return [
        f"With a value, as --name=value: {' '.join(f'--{name}' for name in _VALUES)}",
        f"Switches: {' '.join(f'--{name}' for name in _SWITCHES)}",
        f"Other spellings: {' '.join(f'--{name}' for name in _ALIASES)}",
        "They mean what they do for trtexec 10. --backend, which is ours, is auto, tensorrt, tensorrt-rtx or cpu.",
        "Any other flag of trtexec is reported as having no effect, or is refused.",
    ]
