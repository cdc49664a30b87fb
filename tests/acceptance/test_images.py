import csv
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton

from tests.support import IMAGENET, build, real_model, server_process
from trtserve.data.samples import read_batch

pytestmark = pytest.mark.slow


def test_resnet18_scores_the_same_from_jpeg_bytes_as_from_tensors(tmp_path):
    engine = build(real_model("resnet18"), preprocess="imagenet")
    engine.save(tmp_path / "resnet18.engine")
    with (IMAGENET / "validation-labels.csv").open() as file:
        labels = {IMAGENET / "validation" / row["file"]: int(row["label"]) for row in csv.DictReader(file)}
    (name,), (output,) = ([spec.name for spec in specs] for specs in (engine.info.inputs, engine.info.outputs))

    def is_right(path, datatype):
        is_file = datatype == "BYTES"
        array = np.array([path.read_bytes()], object) if is_file else read_batch(path, engine.info, print)[name]
        tensor = triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array)
        return client.infer("resnet18", [tensor]).as_numpy(output).argmax() == labels[path]

    with (
        server_process(tmp_path / "log", tmp_path / "resnet18.engine") as (_, address),
        triton.InferenceServerClient(address) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        from_files, from_tensors = (np.mean([*pool.map(is_right, labels, [kind] * 500)]) for kind in ("BYTES", "FP32"))
    print(f"top-1 from files {from_files:.1%}, from tensors {from_tensors:.1%}")
    assert from_tensors == pytest.approx(0.806, abs=0.00401)
    assert from_files == pytest.approx(from_tensors, abs=0.004)
