"""Each Caffe layer agrees with OpenCV's DNN module."""

import numpy as np
import pytest

import trtserve
from tests.graph.importers.caffe_files import declared, layer, write
from tests.support import floats

pytestmark = pytest.mark.frameworks

SHAPE = (2, 4, 9, 8)
SMALLER = layer("Pooling", "pooling_param { kernel_size: 4 }", name="small")
OTHER = layer("TanH", name="t")
POOLED = layer("Pooling", "pooling_param { pool: AVE global_pooling: true }", name="g") + layer(
    "Flatten", name="f", bottoms="g"
)
# The layers, and the shapes of the weights of "y".
CASES = {
    "a grouped convolution": (
        layer("Convolution", "convolution_param { num_output: 6 group: 2 kernel_size: 3 stride: 2 pad: 1 }"),
        [(6, 2, 3, 3), (6,)],
    ),
    "a dilated one": (
        layer(
            "Convolution",
            "convolution_param { num_output: 3 bias_term: false kernel_size: [3, 2] pad_h: 2 pad_w: 0 dilation: 2 }",
        ),
        [(3, 4, 3, 2)],
    ),
    "a deconvolution": (
        layer("Deconvolution", "convolution_param { num_output: 6 group: 2 kernel_size: 4 stride: 2 pad: 1 }"),
        [(4, 3, 4, 4), (6,)],
    ),
    "an inner product": (layer("InnerProduct", "inner_product_param { num_output: 5 }"), [(5, 288), (5,)]),
    "one of axis 2": (layer("InnerProduct", "inner_product_param { num_output: 5 axis: 2 }"), [(5, 72), (5,)]),
    "a scale": (layer("Scale", "scale_param { bias_term: true }"), [(4,), (4,)]),
    "a scale of rows": (layer("Scale", "scale_param { axis: 2 bias_term: true }"), [(9,), (9,)]),
    "a scale by a blob": (POOLED + layer("Scale", "scale_param { axis: 0 }", bottoms="x f"), []),
    "PReLU": (layer("PReLU"), [(4,)]),
    "Normalize": (layer("Normalize", "norm_param { across_spatial: false channel_shared: false }"), [(4,)]),
    "a sum": (OTHER + layer("Eltwise", "eltwise_param { coeff: 2 coeff: -1 }", bottoms="x t"), []),
    "a product": (OTHER + layer("Eltwise", "eltwise_param { operation: PROD }", bottoms="x t x"), []),
    "a maximum": (OTHER + layer("Eltwise", "eltwise_param { operation: MAX }", bottoms="x t"), []),
    "Concat": (OTHER + layer("Concat", "concat_param { axis: 2 }", bottoms="x t"), []),
    "Crop": (SMALLER + layer("Crop", "crop_param { axis: 2 offset: 1 offset: 2 }", bottoms="x small"), []),
    "Slice": (
        layer("Slice", "slice_param { slice_point: 1 }", name="s", tops="a b") + layer("Concat", bottoms="b a"),
        [],
    ),
    **{
        kind: (layer(kind), [])
        for kind in ("AbsVal", "BNLL", "Dropout", "ELU", "Sigmoid", "Softmax", "TanH", "Flatten")
    },
    **{
        settings: (layer(kind, settings), [])
        for kind, settings in [
            ("ReLU", "relu_param { negative_slope: 0.1 }"),
            ("Power", "power_param { power: 2 scale: 0.5 shift: 1 }"),
            ("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }"),
            ("LRN", "lrn_param { local_size: 3 alpha: 0.5 }"),
            ("LRN", "lrn_param { local_size: 3 alpha: 0.5 norm_region: WITHIN_CHANNEL }"),
            ("MVN", "mvn_param { across_channels: true }"),
            ("Permute", "permute_param { order: [0, 2, 3, 1] }"),
            ("Reshape", "reshape_param { shape { dim: 0 dim: -1 dim: 6 } }"),
            ("Reshape", "reshape_param { shape { dim: 3 dim: 3 } axis: 2 num_axes: 1 }"),
            ("Pooling", "pooling_param { kernel_size: 3 stride: 2 }"),
            ("Pooling", "pooling_param { kernel_size: 3 stride: 2 ceil_mode: false }"),
            ("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 }"),
            ("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"),
            ("Pooling", "pooling_param { pool: AVE kernel_size: 2 stride: 2 pad: 1 }"),
        ]
    },
}


def both(path, x):
    cv2 = pytest.importorskip("cv2")
    theirs = cv2.dnn.readNetFromCaffe(str(path), str(path.with_suffix(".caffemodel")))
    theirs.setInput(x)
    engine = trtserve.Builder().build(trtserve.Network.load(path), trtserve.BuilderConfig(backend="cpu"))
    return engine.create_context().run({"x": x})["y"], theirs.forward("y")


@pytest.mark.parametrize("case", CASES)
def test_a_layer_agrees(tmp_path, case):
    text, shapes = CASES[case]
    weights = {"y": [floats(*shape, seed=1) for shape in shapes]}
    ours, theirs = both(write(tmp_path, declared(*SHAPE) + text, weights), floats(*SHAPE))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("coding", ["CENTER_SIZE", "CORNER", 2])
def test_an_ssd_head_finds_the_same_boxes(tmp_path, coding):
    def head(name, outputs):
        return (
            layer("Convolution", f"convolution_param {{ num_output: {outputs} kernel_size: 2 stride: 2 }}", name=name)
            + layer("Permute", "permute_param { order: [0, 2, 3, 1] }", name=f"{name}/p", bottoms=name)
            + layer("Flatten", name=f"{name}/f", bottoms=f"{name}/p")
        )

    priors = "min_size: 3 max_size: 5 aspect_ratio: 2 flip: true clip: true variance: [0.1, 0.1, 0.2, 0.2]"
    detection = (
        f"num_classes: 3 share_location: true background_label_id: 0 code_type: {coding} keep_top_k: 30 "
        "confidence_threshold: 0.1 nms_param { nms_threshold: 0.3 top_k: 12 }"
    )
    text = (
        declared(1, 4, 10, 8)
        + head("loc", 16)
        + head("conf", 12)
        + layer("Sigmoid", name="scores", bottoms="conf/f")
        + layer("PriorBox", f"prior_box_param {{ {priors} }}", name="priors", bottoms="loc x")
        + layer("DetectionOutput", f"detection_output_param {{ {detection} }}", bottoms="loc/f scores priors")
    )
    weights = {name: [floats(size, 4, 2, 2, seed=size) / 8, floats(size)] for name, size in (("loc", 16), ("conf", 12))}
    ours, theirs = (each[0, 0] for each in both(write(tmp_path, text, weights), floats(1, 4, 10, 8)))
    theirs = theirs[theirs[:, 2] > 0]
    assert 5 < len(theirs) < 24 and ours.shape == (30, 7)
    np.testing.assert_allclose(ours[: len(theirs)], theirs[np.argsort(-theirs[:, 2])], atol=1e-5)
    assert (ours[len(theirs) :, 1] == -1).all()
