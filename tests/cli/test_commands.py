import logging
import pkgutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import trtserve
from tests.support import RELU, floats, heavy_model, model, save, serving


@pytest.fixture(params=["engine", "onnx", "grpc"])
def target(request, cli, tmp_path):
    source = save(tmp_path / "m.onnx", heavy_model())
    if request.param == "grpc":
        with serving(source) as server:
            yield f"grpc://{server.address}/m"
    else:
        assert cli("build", source, "-o", "m.engine").status == 0
        yield f"m.{request.param}"


def test_build_and_inspect_print_the_same(cli, tmp_path):
    built = cli("build", save(tmp_path / "m.onnx", RELU), "-o", "m.engine", "--json").json
    assert built == cli("inspect", "m.engine", "--json").json
    assert {"backend", "source_sha256", "weight_bytes", "inputs", "outputs", "precisions"} <= built.keys()
    assert {"name": "x", "dtype": "float32", "shape": [-1, 4]}.items() <= built["inputs"][0].items()
    assert "x  float32 [1..32, 4]" in cli("inspect", "m.engine").out
    assert "reads a file" in cli("inspect", "grpc://localhost:1/m").refusal


def test_run(cli, target):
    x = floats(2, 512)
    np.save("x.npy", x)
    finished = cli("run", target, "--input", "x.npy", "--output", "y.npz")
    assert "[2, 512]" in finished.out
    assert "cpu backend in fp32" in finished.out
    np.testing.assert_allclose(np.load("y.npz")["y"], -np.maximum(x, 0) @ floats(512, 512), atol=1e-3)
    np.save("x.npy", floats(2, 5))
    assert "expected [1..32, 512]" in cli("run", target, "--input", "x.npy", "--output", "z.npz").refusal
    assert "give --input" in cli("run", target).refusal


def test_profile(cli, target):
    report = cli("profile", target, "--shapes", "x:2x512", "--runs", 3, "--json").json
    assert all(report[key] > 0 for key in ("build_ms", "load_ms", "first_run_ms", "mean_ms"))
    assert max(report["layers"], key=lambda layer: layer["mean_ms"])["nodes"] == ["heavy"]
    assert (report["shapes"], report["generated_inputs"]) == ({"x": [2, 512]}, True)
    assert "heavy" in cli("profile", target, "--runs", 1).out
    assert "'x'" in cli("profile", target, "--shapes", "input:1x512").refusal


def test_preprocessing_can_be_given_with_the_images(cli, tmp_path):
    source = save(tmp_path / "m.onnx", "(float[N,3,2,2] x) => (float[N,3,2,2] y) { y = Neg(x) }")
    Image.new("RGB", (4, 4), (9, 9, 9)).save("a.png")
    given = "--input", "a.png", "--preprocess", "scale=3"
    assert cli("run", source, *given, "-o", "y.npz").status == 0
    assert set(np.load("y.npz")["y"].flat) == {-3}
    assert cli("profile", source, *given, "--runs", 1, "--json").json["shapes"] == {"x": [1, 3, 2, 2]}
    constant = save(tmp_path / "c.onnx", "() => (float y) { y = Constant<value_float=1.0>() }")
    for command in ("run", "profile", "bench"):
        assert "without --input" in cli(command, source, *given[2:]).refusal
        assert "with one input" in cli(command, constant, *given).refusal


@pytest.mark.parametrize(
    ("text", "given", "dtype"),
    [
        ("(string[2] x) => (string[2] file) { file = Identity(x) }", ["é", ""], "string"),
        ("(float[2] x) => (bfloat16[2] file) { file = Cast<to=16>(x) }", np.float32([1.5, 2]), "bfloat16"),
    ],
)
def test_outputs_of_any_name_and_type_load_without_pickle(cli, tmp_path, text, given, dtype):
    np.savez("in.npz", x=given)
    report = cli("run", save(tmp_path / "m.onnx", text), "-i", "in.npz", "-o", "out.npz", "--json").json
    assert report["outputs"][0]["dtype"] == dtype
    assert np.load("out.npz")["file"].tolist() == list(given)


def test_names_from_a_model_stay_text(cli, tmp_path):
    source = model(RELU)
    source.graph.node[0].name = source.graph.input[0].name = source.graph.node[0].input[0] = "[/bold]\x1b[2J:smile:"
    cli("build", save(tmp_path / "m.onnx", source), "-o", "m.engine")
    for printed in (cli("inspect", "m.engine").out, cli("profile", "m.engine").out, cli("run", "m.engine").refusal):
        assert r"[/bold]\x1b[2J:smile:" in printed


@pytest.mark.parametrize(
    ("output", "words"), [("m.onnx", "would replace"), ("absent/m.engine", "does not exist"), (".", "folder")]
)
def test_an_invalid_destination(cli, tmp_path, output, words):
    before = save(tmp_path / "m.onnx", RELU).read_bytes()
    assert words in cli("build", "m.onnx", "-o", output).refusal
    assert (tmp_path / "m.onnx").read_bytes() == before


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("build m.onnx -o e.onnx.data", "holds the weights of m.onnx"),
        ("build m.engine --source m.onnx -o e.onnx.data", "holds the weights of m.onnx"),
        ("export m.onnx --format onnx -o e.onnx", "holds the weights of m.onnx"),
        ("profile m.onnx --html e.onnx.data", "holds the weights of m.onnx"),
        ("exec --onnx=m.onnx --saveEngine=e.onnx.data", "holds the weights of m.onnx"),
        ("exec --onnx=m.onnx --loadInputs=x:x.npz --exportOutput=x.npz", "x.npz is also read"),
        ("build m.onnx --int8 --calib x.npz -o x.npz", "x.npz is also read"),
        ("build m.onnx --int8 --calib x.npz --calib-cache new -o new", "new is also read"),
        ("run m.onnx --input x.npz --output ./x.npz", "x.npz is also read"),
        ("profile m.onnx --input x.npz --html x.npz", "x.npz is also read"),
    ],
)
def test_what_a_command_reads_is_never_replaced(cli, tmp_path, command, words):
    source = model("(float[1,32] x) => (float[1,32] y) { y = MatMul(x, w) }", w=floats(32, 32))
    onnx.save(source, "m.onnx", save_as_external_data=True, location="e.onnx.data")
    np.savez("x.npz", x=floats(1, 32))
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    done = cli(*command.split())
    assert (done.status, words in done.err) == (2, True), done.err
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("run m.onnx --input data --output data/0.npz", "is a sample of data"),
        ("run m.onnx --input linked --output data/deep/1.npz", "is a sample of linked"),
        ("run m.onnx --input data --output link.npz", "is a sample of data"),
        ("run m.onnx --input data --output hard.npz", "is a sample of data"),
        ("run m.onnx --input data --output elsewhere/2.npz", "is a sample of data"),
        ("build m.onnx --int8 --calib data -o data/deep/1.npz", "is a sample of data"),
        ("build m.onnx --fp16 --eval data -o data/0.npz", "is a sample of data"),
        ("build m.onnx --int8 --calib data --calib-cache data/0.npz -o e", "is a sample of data"),
        ("build m.onnx --int8 --calib data --timing-cache data/0.npz -o e", "is a sample of data"),
        ("build m.onnx --int8 --calib data --timing-cache c --calib-cache c -o e", "c is also read"),
        ("export m.onnx --format onnx --int8 --calib data -o link.onnx", "is a sample of data"),
        ("export m.onnx --format trtexec --int8 --calib data --calib-cache data/c.npy -o e", "from now on"),
        ("profile m.onnx --input data --html data/0.npz", "is a sample of data"),
        ("analyze m.onnx --input data --html data/0.npz", "is a sample of data"),
        ("bench m.onnx --input data --html data/0.npz", "is a sample of data"),
        ("run m.onnx --input data --output data/deep/new.npz", "from now on"),
        ("run m.onnx --input data --output elsewhere/new.npz", "from now on"),
        ("profile m.onnx --input linked --html data/new.PNG", "from now on"),
        ("exec --onnx=m.onnx --timingCacheFile=m.onnx", "m.onnx is also read"),
    ],
)
def test_the_samples_in_a_folder_are_neither_replaced_nor_added_to(cli, tmp_path, command, words):
    def files():
        return {each: each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()}

    save(tmp_path / "m.onnx", RELU)
    for name in ("data/0.npz", "data/deep/1.npz", "elsewhere/2.npz"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.savez(name, x=floats(1, 4))
    links = {"linked": "data", "link.npz": "data/0.npz", "link.onnx": "data/0.npz", "data/more": "../elsewhere"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    (tmp_path / "hard.npz").hardlink_to("data/0.npz")
    before, done = files(), cli(*command.split())
    assert (done.status, words in done.err) == (2, True), done.err
    assert files() == before


def test_a_file_that_is_not_a_sample_may_be_written_into_the_data_folder(cli, tmp_path):
    save(tmp_path / "m.onnx", RELU)
    np.savez("0.npz", x=floats(1, 4))
    for _ in range(2):
        assert cli("build", "m.onnx", "--fp16", "--eval", ".", "-o", "m.engine").status == 0
        assert cli("run", "m.engine", "--input", ".", "--output", ".out.npz").status == 0


def test_a_raw_dump_does_not_replace_the_input(cli, tmp_path):
    save(tmp_path / "m.onnx", "(float[1,4] x) => (float[1,4] y) { y = Neg(x) }")
    command = "exec", "--onnx=m.onnx", "--dumpRawBindingsToFile", "--duration=0", "--warmUp=0"
    assert cli(*command).status == 0
    (dump,) = tmp_path.glob("y.output.*")
    before = dump.read_bytes()
    assert "is also read" in cli(*command, f"--loadInputs=x:{dump.name}").err
    assert dump.read_bytes() == before


def test_an_engine_that_is_rebuilt_in_place_stays_private(cli, tmp_path):
    assert cli("build", save(tmp_path / "m.onnx", RELU), "-o", "m.engine").status == 0
    (tmp_path / "m.engine").chmod(0o600)
    assert cli("build", "m.engine", "-o", "m.engine").status == 0
    assert (tmp_path / "m.engine").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("format", ["onnx", "trtexec", "deepstream"])
def test_a_model_takes_no_source(cli, tmp_path, format):
    save(tmp_path / "m.onnx", RELU)
    output = "out.onnx" if format == "onnx" else "out"
    assert "is not an engine" in cli("export", "m.onnx", "--format", format, "-o", output, "--source", "m.onnx").refusal


@pytest.mark.parametrize("address", ["grpc://127.0.0.1:1", "http://127.0.0.1:1/m"])
def test_an_address_without_a_model(cli, address):
    assert "grpc://host:port/model" in cli("profile", address).refusal


@pytest.mark.slow
def test_doctor(cli):
    report = cli("doctor", "--json").json
    assert {backend["name"]: backend["usable"] for backend in report["backends"]}["cpu"]
    assert report["libraries"]["numpy"] == np.__version__
    assert "DLA cores" in cli("doctor").out


@pytest.mark.parametrize("digit", [0, 3, 8])
def test_demo(cli, digit):
    printed = cli("demo", "--digit", digit).out
    assert f"The answer is {digit}," in printed
    assert "conv1 + bn1 + relu1" in printed


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "trtserve", "serve", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "--grpc-port" in finished.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "grpc", "PIL"}


def test_every_public_name_exists_and_no_submodule_shadows_it():
    assert all(getattr(trtserve, name) for name in trtserve.__all__)
    assert not {each.name for each in pkgutil.iter_modules(trtserve.__path__)} & set(trtserve.__all__)


def test_build_prints_each_warning_once(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("trtserve"), "propagate", False)  # Or pytest's handler takes the records.
    source = save(tmp_path / "m.onnx", "(float[1,32] x) => (float[1,32] y) { y = MatMul(x, w) }", w=floats(32, 32))
    built = cli("build", source, "-o", "m.engine", "--int8", "--timing-only", "--json")
    assert built.err.splitlines() == [f"warning: {each}" for each in built.json["warnings"]] != []


def test_a_name_too_long_for_the_file_system(cli):
    assert "too long" in cli("build", "m.onnx", "-o", "a" * 300 + ".engine").refusal


@pytest.mark.parametrize(
    ("command", "work"),
    [
        ("analyze", "trtserve.analysis.input_model.InputModel.analyze"),
        ("profile", "trtserve.commands.profile.open_model"),
    ],
)
def test_a_missing_against_file_is_refused_before_the_work(cli, tmp_path, monkeypatch, command, work):
    monkeypatch.setattr(work, lambda *_: pytest.fail("the work began"))
    save(tmp_path / "m.onnx", RELU)
    assert "does not exist" in cli(command, "m.onnx", "--against", "absent.engine", "--html", "r.html").refusal
