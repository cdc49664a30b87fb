"""Command lines from NVIDIA's guides, from bug reports and from public scripts, with our models put in."""

import shlex

import pytest

from tests.support import IMAGENET, real_model

pytestmark = pytest.mark.slow
IMAGES = "--minShapes=input:1x3x224x224 --optShapes=input:{}x3x224x224 --maxShapes=input:{}x3x224x224"
TOKENS = " ".join(
    f"--{bound}Shapes=input_ids:{size},attention_mask:{size},token_type_ids:{size}"
    for bound, size in (("min", "1x1"), ("opt", "1x16"), ("max", "1x64"))
)
# Where it was found: its flags.
LINES = {
    "trtexec's README: a batch": "--onnx=resnet18 --shapes=input:32x3x224x224",
    "trtexec's README: a range": f"--onnx=resnet18 {IMAGES.format(16, 32)} --shapes=input:5x3x224x224",
    "trtexec's README: a trace": "--onnx=googlenet --exportTimes=trace.json",
    "trtexec's README: tuning": "--onnx=resnet50 --saveEngine=g2.trt --best --skipInference",
    "trtexec's README: streams": "--loadEngine=made.trt --streams=3",
    "trtexec's README: strong types": "--onnx=mobilenetv2-7 --stronglyTyped",
    "trtexec's README: a DLA": "--onnx=mobilenetv2-7 --useDLACore=1 --int8 --allowGPUFallback",
    "NVIDIA/TensorRT#4432": "--onnx=resnet18 --saveEngine=car.engine --fp16",
    "NVIDIA/TensorRT#1127": f"--onnx=resnet18 --saveEngine=m.trt {IMAGES.format(16, 16)}",
    "NVIDIA/TensorRT#3229": "--onnx=resnet18 --saveEngine=m.trt --minShapes=input:2x3x224x224 "
    "--maxShapes=input:2x3x224x224 --fp16 --workspace=8192",
    "a cookbook: sizes in MiB": f"--onnx=resnet18 --saveEngine=m.plan {IMAGES.format(4, 16)} "
    "--memPoolSize=workspace:1024MiB --verbose",
    "a guide to Q/DQ logs": "--onnx=quantized.onnx --int8 --verbose --dumpLayerInfo --dumpProfile "
    "--profilingVerbosity=detailed --exportLayerInfo=layers.json --saveEngine=m.engine",
    "a report on TensorRT 7": "--onnx=googlenet --explicitBatch --saveEngine=m.engine --workspace=2048 --fp16",
    "a report on TensorRT 6": "--onnx=resnet18 --saveEngine=m.trt --fp16 --batch=3 --verbose",
    "a report on sequences": f"--onnx=minilm {TOKENS} --verbose",
    "a log of TensorRT 10.3": "--onnx=resnet50 --fp16 --noDataTransfers --iterations=2",
    "an engine explorer's profile": "--verbose --noDataTransfers --useCudaGraph --separateProfileRun --useSpinWait "
    "--nvtxMode=verbose --loadEngine=made.trt --exportTimes=timing.json --exportProfile=profile.json",
    "a script: a cache and a DLA": "--onnx=resnet18 --int8 --fp16 --calib=made.cache --verbose --useDLACore=0 "
    "--allowGPUFallback --saveEngine=m.trt --workspace=512",
    "a script: a cache and pins": f"--onnx=resnet18 --int8 --fp16 --calib=made.cache {IMAGES.format(1, 1)} "
    "--precisionConstraints=obey --layerPrecisions=flatten:fp16,logits:fp16 --saveEngine=m.engine",
    "a script: FP16 at the edges": "--onnx=resnet18 --saveEngine=m.trt --shapes=input:1x3x224x224 "
    "--inputIOFormats=fp16:chw --outputIOFormats=fp16:chw --precisionConstraints=obey --layerPrecisions=pool:fp32",
    "a script: tactics": "--onnx=resnet18 --saveEngine=m.plan --fp16 --precisionConstraints=obey "
    "--layerPrecisions=*:fp32,*.conv1:fp16 --tacticSources=-CUBLAS,-CUBLAS_LT,-CUDNN --memPoolSize=workspace:4096",
    "a script: no TF32": "--onnx=googlenet --saveEngine=m.engine --noTF32",
}
BRIEF = ("--duration=0", "--warmUp=0", "--iterations=2")


@pytest.mark.parametrize("source", LINES)
def test_it_runs_or_says_what_hardware_it_lacks(cli, tmp_path, source):
    line, resnet = LINES[source], real_model("resnet18")
    if "made.trt" in line:
        assert cli("exec", f"--onnx={resnet}", "--saveEngine=made.trt", "--int8", "--skipInference").status == 0
    if "made.cache" in line or "quantized.onnx" in line:
        (tmp_path / "photos").mkdir()
        for image in sorted((IMAGENET / "calibration").iterdir())[:2]:
            (tmp_path / "photos" / image.name).symlink_to(image)
        flags = "--int8", "--calib", "photos", "--preprocess", "imagenet", "--calib-cache", "made.cache"
        assert cli("export", resnet, "--format", "onnx", "-o", "quantized.onnx", *flags).status == 0
    words = [
        f"--onnx={real_model(word[7:])}" if word.startswith("--onnx=") and "." not in word else word
        for word in shlex.split(line)
    ]
    done = cli("exec", *words, *BRIEF)
    if "--useDLACore" in line:
        assert done.status == 2 and "needs TensorRT" in done.err and "&&&& FAILED" in done.out
        return
    assert done.status == 0, done.err
    assert ("Throughput: " in done.out) == ("--skipInference" not in line) and "&&&& PASSED" in done.out
    written = [word.partition("=")[2] for word in words if word.startswith(("--saveEngine", "--export"))]
    assert all((tmp_path / name).stat().st_size for name in written)
