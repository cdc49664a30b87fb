"""JPEG and PNG files sent as they are."""

import base64
import io
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.http as triton_http
from PIL import Image

from tests.server.local import LocalCall
from tests.support import ask_http, build, put_model, run, served, serving, wait_until
from trtserve import Client, InputError, ServerError
from trtserve.client.client import call_method
from trtserve.data.samples import read_batch
from trtserve.processing.preprocessors.image import ImagePreprocessor
from trtserve.protocol.messages import inference
from trtserve.server.options import TRANSPORTS
from trtserve.server.scheduling.base import ModelClosedError

PIXELS = "(float[N,3,8,8] x) => (float[N,3,8,8] y) { y = Identity(x) }"
COLORS = "(float[N,3,8,8] x) => (float[N,3] y) { y = ReduceMean<axes=[2,3], keepdims=0>(x) }"


def sample_image(seed=0, size=(30, 20), format="JPEG", color=None, **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    saved = io.BytesIO()
    (Image.new("RGB", size, color) if color else Image.fromarray(pixels)).save(saved, format, **options)
    return saved.getvalue()


@pytest.fixture(scope="module")
def engine():
    return build(PIXELS, preprocess="imagenet", max_batch=4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, engine):
    made = tmp_path_factory.mktemp("models")
    engine.save(made / "pixels.engine")
    build(PIXELS).save(made / "plain.engine")
    build(COLORS, preprocess="scale=255", class_names=["red", "green", "blue"]).save(made / "colors.engine")
    return made


@pytest.fixture(scope="module", params=TRANSPORTS)
def server(folder, request):
    with serving(folder, transport=request.param, max_pixels=10_000) as running:
        yield running


@pytest.fixture
def as_calibrated(engine, tmp_path):
    """What reading DATA makes of these files."""

    def read(*files):
        for index, content in enumerate(files):
            (tmp_path / f"{index}.jpg").write_bytes(content)
        return read_batch(tmp_path, engine.info, print)["x"]

    return read


@pytest.fixture
def held(monkeypatch):
    """Decoding waits until this is set."""
    release, decode = threading.Event(), ImagePreprocessor.preprocess
    release.decoded = []

    def waiting(self, content, index, *more):
        release.decoded.append(content)
        assert release.wait(60)
        return decode(self, content, index, *more)

    monkeypatch.setattr(ImagePreprocessor, "preprocess", waiting)
    monkeypatch.setattr("trtserve.server.models.preprocess_pool.usable_cores", lambda: 1)
    yield release
    release.set()


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize("shape", [[3], [3, 1]])
def test_a_stock_client_gets_just_what_calibration_saw(server, as_calibrated, protocol, shape):
    files = sample_image(1), sample_image(2, (9, 40), "PNG"), sample_image(3, progressive=True)
    library = triton if protocol == "grpc" else triton_http
    tensor = library.InferInput("x", shape, "BYTES").set_data_from_numpy(np.array(files, object).reshape(shape))
    with library.InferenceServerClient(server.addresses[protocol]) as client:
        assert np.array_equal(client.infer("pixels", [tensor]).as_numpy("y"), as_calibrated(*files))


def test_every_other_way_to_send_one(server, engine, as_calibrated):
    expected = as_calibrated(file := sample_image())
    with Client(server.address) as client:
        answers = [client.infer("pixels", {"x": each})["y"] for each in (file, [file], np.array([file], object))]
        traced = client.infer("pixels", {"x": file}, layer_times=True)
        tensor = {"name": "x", "datatype": "BYTES", "shape": [1]}
        typed = inference.ModelInferRequest(
            model_name="pixels", inputs=[tensor | {"contents": {"bytes_contents": [file]}}]
        )
        answers.append(np.frombuffer(call_method(client, "ModelInfer", typed, 30).raw_output_contents[0], np.float32))
    for body in (file, {"inputs": [tensor | {"data": [base64.b64encode(file).decode()]}]}):
        answers.append(
            ask_http(server.addresses["http"], "POST", "/v2/models/pixels/infer", body)[1]["outputs"][0]["data"]
        )
    assert traced.layer_times
    for answer in (*answers, traced["y"], run(engine, x=[file])["y"]):
        assert np.array_equal(np.array(answer, np.float32).ravel(), expected.ravel())


def test_classification_gives_the_engines_class_names(server):
    files = np.array([sample_image(color=each, format="PNG") for each in ("blue", "red")], object)
    tensor = triton.InferInput("x", [2], "BYTES").set_data_from_numpy(files)
    with triton.InferenceServerClient(server.address) as client:
        result = client.infer("colors", [tensor], outputs=[triton.InferRequestedOutput("y", class_count=1)])
    assert result.as_numpy("y").ravel().tolist() == [b"1.000000:2:blue", b"1.000000:0:red"]


@pytest.mark.parametrize(
    ("model", "files", "words"),
    [
        ("pixels", [sample_image(), sample_image()[:-200]], "file 1 of input 'x' is damaged"),
        ("pixels", [sample_image(), sample_image(format="GIF")], "file 1 of input 'x' starts with b'GIF8"),
        ("pixels", [b"cat.jpg"], "starts with b'cat.jpg', expected the bytes of a JPEG or PNG"),
        ("pixels", [b"/9j/A"], "is damaged"),
        ("pixels", [sample_image(size=(101, 100))], "has over 10,000 pixels"),
        ("pixels", [sample_image(size=(1, 5000))], "too long and thin"),
        ("pixels", [sample_image(progressive=True)[:-2] + b"\xff\xda\0\2" * 500], "over 500 scans"),
        ("pixels", [sample_image()] * 5, "holds 5 files, expected 1 to 4"),
        ("pixels", np.array([[sample_image()] * 2], object), "in the shape [1, 2], expected [N]"),
        ("plain", [sample_image()], "only an engine that was built with `preprocess`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faulty_files_are_refused_in_words(server, model, files, words):
    with Client(server.address) as client, pytest.raises(ServerError) as raised:
        client.infer(model, {"x": files})
    assert (raised.value.status, words in str(raised.value)) == ("INVALID_ARGUMENT", True), raised.value


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_damaged_file_is_refused_or_decoded_and_nothing_else(engine):
    images, chance, refused = ImagePreprocessor(engine.info), random.Random(0), 0
    exif = Image.Exif()
    exif[0x0112] = 6
    for _ in range(300):
        content = bytearray(sample_image(size=(12, 9), format=chance.choice(["JPEG", "PNG"]), exif=exif))
        for _ in range(3):
            content[chance.randrange(8, len(content))] = chance.randrange(256)
        try:
            assert images.preprocess(bytes(content), 0)["x"].shape == (1, 3, 8, 8)
        except InputError:
            refused += 1
    assert 50 < refused < 300


@pytest.mark.parametrize("options", [{}, {"dpi": (72, 72)}, {"format": "PNG"}])
def test_unreadable_exif_data_counts_as_none(engine, options):
    def decode(content):
        return ImagePreprocessor(engine.info).preprocess(content, 0)["x"]

    assert np.array_equal(decode(sample_image(exif=b"Exif\0\0not TIFF", **options)), decode(sample_image(**options)))


def test_files_and_tensors_share_a_run_that_a_corrupt_file_is_left_out_of(serve, engine, as_calibrated):
    model, files = serve(engine), (sample_image(1), sample_image(2))
    expected = as_calibrated(*files)
    with model.busy():
        futures = [model.send(x=each) for each in (files[0], files[1][:-100], expected[:1], files[1])]
        with pytest.raises(InputError, match="damaged"):
            futures.pop(1).result(30)
        wait_until(lambda: model.model._scheduler.waiting[0] == 3)
    for future, row in zip(futures, (0, 0, 1), strict=True):
        assert np.array_equal(future.result(30)["y"][0], expected[row])
    assert model.runs() == {3: 1}


def test_pillow_is_imported_at_the_load_and_only_with_preprocessing(serve, engine, monkeypatch):
    imports = []
    monkeypatch.setattr(Image, "preinit", lambda: imports.append(True))
    serve(build(PIXELS))
    assert not imports
    serve(engine)
    assert imports


def test_the_server_answers_while_it_decodes(folder, held):
    with serving(folder) as server, Client(server.address) as client, ThreadPoolExecutor() as pool:
        slow = pool.submit(client.infer, "pixels", {"x": sample_image()})
        wait_until(lambda: held.decoded)
        assert client.infer("pixels", {"x": np.ones((1, 3, 8, 8), np.float32)}, timeout=30)["y"].all()
        assert not slow.done()
        held.set()
        assert slow.result(30)["y"].shape == (1, 3, 8, 8)


def test_waiting_files_are_bounded_and_a_cancelled_one_is_never_decoded(serve, engine, held):
    model, call = serve(engine, max_queue_requests=2), LocalCall()
    first, cancelled, refused = (model.send(each, x=sample_image(n)) for n, each in enumerate((None, call, None)))
    with pytest.raises(ServerError, match="2 requests of images to decode") as raised:
        refused.result(0)
    assert (raised.value.status, model.model.report().waiting) == ("RESOURCE_EXHAUSTED", 2)
    call.cancelled = True
    held.set()
    assert cancelled.exception(30).status == "CANCELLED"
    assert first.result(30) and held.decoded == [sample_image(0)]


def test_small_files_count_with_the_size_of_their_tensor(serve):
    model = serve(build(PIXELS.replace("8,8", "64,64"), preprocess="imagenet"), max_request_bytes=60_000)
    assert model.send(x=sample_image()).result(30)
    with pytest.raises(ServerError, match="98,304 bytes"):
        model.send(x=[sample_image()] * 2)


def test_an_unload_answers_what_is_being_decoded(serve, engine, held):
    model = serve(engine)
    future = model.send(x=sample_image())
    model.model.close()
    with pytest.raises(ModelClosedError):
        model.send(x=sample_image())
    assert not model.model.join(0)
    held.set()
    assert future.result(30)["y"].shape == (1, 3, 8, 8)
    assert model.model.join(time.monotonic() + 30)


def test_a_configuration_narrows_the_batch_and_its_labels_win(tmp_path):
    config = 'max_batch_size: 2 output [{name: "y" dims: [3] label_filename: "names.txt"}]'
    folder = put_model(tmp_path / "m", build(COLORS, preprocess="imagenet", class_names=list("abc")), config=config)
    (folder / "names.txt").write_text("r\ng\nb")
    with serving(folder) as server, Client(server.address) as client:
        assert served(server, "m").settings.labels == {"y": ("r", "g", "b")}
        with pytest.raises(ServerError, match="holds 3 files, expected 1 to 2"):
            client.infer("m", {"x": [sample_image()] * 3})


def test_a_model_with_no_batch_axis_takes_one_file(serve):
    engine = build("(uint8[4,6,3] x) => (uint8[4,6,3] y) { y = Identity(x) }", preprocess="scale=1,order=bgr")
    model, red = serve(engine), sample_image(color="red", format="PNG")
    assert np.array_equal(model.send(x=red).result(30)["y"], np.broadcast_to([0, 0, 255], (4, 6, 3)))
    with pytest.raises(InputError, match=r"holds 2 files, expected 1$"):
        model.send(x=[red] * 2)
