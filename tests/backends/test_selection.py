import tritonclient.grpc as triton

from tests.support import RELU, save, server_process
from trtserve.backends import nvidia


def test_field_case_16_a_demand_for_tensorrt_is_refused(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(nvidia, "find_gpus", lambda: nvidia.DetectedGpus((), "no NVIDIA driver is installed"))
    message = cli("build", save(tmp_path / "m.onnx", RELU), "-o", "m.engine", "--backend", "tensorrt").refusal
    assert "no NVIDIA driver" in message
    assert "--backend cpu" in message
    assert not (tmp_path / "m.engine").exists()


def test_field_case_16_the_automatic_choice_is_stated_everywhere(cli, tmp_path):
    source = save(tmp_path / "m.onnx", RELU)
    assert "the CPU backend was chosen, because" in cli("build", source, "-o", "m.engine").out
    report = cli("build", source, "-o", "m.engine", "--json").json
    assert (report["backend"], report["precision"], report["precisions"]) == ("cpu", "fp32", {"y": "fp32"})
    with server_process(tmp_path / "log", source) as (_, address), triton.InferenceServerClient(address) as client:
        assert client.get_model_metadata("m").platform == "trtserve_cpu_fp32"
    assert "cpu backend, fp32" in (tmp_path / "log").read_text()


def test_jetpack_is_read_from_the_release_file(tmp_path, monkeypatch):
    monkeypatch.setattr(nvidia, "TEGRA_RELEASE", tmp_path / "release")
    assert nvidia.jetpack() is None
    (tmp_path / "release").write_text("# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic, EABI: aarch64\n")
    assert nvidia.jetpack() == "6 (Jetson Linux 36.4.3)"
