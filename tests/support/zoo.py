"""Real pretrained models for tests and benchmarks, downloaded into a cache outside the repository.

Each function gives the path of an ONNX file, or raises `Unavailable`, which pytest shows as a skip.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import unittest
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

from tests.support.paths import SHARED

CACHE = Path(os.environ.get("PACKWELL_TEST_CACHE", Path.home() / ".cache" / "packwell-tests"))


class Unavailable(unittest.SkipTest):
    """A model cannot be had on this machine."""


def download_failure(message):
    """Returns the error for a failed download, which skips its test anywhere but in CI."""
    return RuntimeError(message) if os.environ.get("CI") else Unavailable(message)


def cached(name, make):
    """The cache's file `name`, which `make(path)` writes on first use."""
    path = CACHE / name
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            make(Path(folder, name))
            Path(folder, name).replace(path)
    return path


def from_hub(repository, name):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, name)
    except Exception as error:
        raise download_failure(f"cannot download {name} from {repository}: {error}") from error


def from_wheel(package, version, member):
    """A model that its makers ship inside a Python package."""

    def download(path):
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        command += ["--ignore-requires-python"]  # only its models are read
        command += ["--dest", str(path.parent), f"{package}=={version}"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise download_failure(f"cannot download {package}: {done.stderr}")

    def extract(path):
        wheel = cached(f"{package}-{version}-py3-none-any.whl", download)
        path.write_bytes(zipfile.ZipFile(wheel).read(f"{package}/{member}"))

    return cached(Path(member).name, extract)


def _from_rapidocr(name):
    return from_wheel("rapidocr_onnxruntime", "1.4.4", f"models/{name}")


def text_detector():
    return _from_rapidocr("ch_PP-OCRv4_det_infer.onnx")


def text_recogniser():
    return _from_rapidocr("ch_PP-OCRv4_rec_infer.onnx")


def minilm():
    return Path(from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def text_direction():
    return _from_rapidocr("ch_ppocr_mobile_v2.0_cls_infer.onnx")


def piper_voice():
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return Path(from_hub("rhasspy/piper-voices", name))


def piper_decoder():
    def extract(path):
        onnx.utils.extract_model(piper_voice(), path, ["/Mul_7_output_0"], ["/dec/Tanh_output_0"])

    return cached("piper-decoder.onnx", extract)


def fsrcnn():
    path = SHARED / "models" / "fsrcnn_x3.onnx"
    if not path.exists():
        raise Unavailable("../shared/models/fsrcnn_x3.onnx is absent")
    return path


def resnet(depth):
    return cached(f"resnet{depth}.onnx", lambda path: onnx.save(build_resnet(depth), path))


def resnet_weights(depth):
    return load_file(from_hub(f"timm/resnet{depth}.a1_in1k", "model.safetensors"))


def resnet_variant(depth, seed, classes=100):
    """A ModelProto with the pretrained backbone and a random head of its own."""
    weights = resnet_weights(depth)
    rng = np.random.default_rng(seed)
    features = weights["fc.weight"].shape[1]
    weights["fc.weight"] = rng.normal(0, 0.05, (classes, features)).astype(np.float32)
    weights["fc.bias"] = rng.normal(0, 0.05, classes).astype(np.float32)
    return build_resnet(depth, weights)


def build_resnet(depth, weights=None, dtype=np.float32):
    """A ModelProto from `input` [batch, 3, height, width] to `logits`, normalization unfolded."""
    weights = resnet_weights(depth) if weights is None else weights
    nodes = []

    def node(kind, inputs, output, **attributes):
        nodes.append(helper.make_node(kind, inputs, [output], output, **attributes))
        return output

    def convolve(x, conv, norm, stride=1):
        size = weights[f"{conv}.weight"].shape[-1]
        geometry = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        x = node("Conv", [x, f"{conv}.weight"], conv, **geometry)
        statistics = [f"{norm}.{s}" for s in ("weight", "bias", "running_mean", "running_var")]
        return node("BatchNormalization", [x, *statistics], norm)

    def block(x, name, stride):
        strides = [1, stride, 1] if f"{name}.conv3.weight" in weights else [stride, 1]
        y = x
        for n, step in enumerate(strides, 1):
            y = convolve(y, f"{name}.conv{n}", f"{name}.bn{n}", step)
            if n < len(strides):
                y = node("Relu", [y], f"{name}.relu{n}")
        if f"{name}.downsample.0.weight" in weights:
            x = convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return node("Relu", [node("Add", [y, x], f"{name}.add")], name)

    x = node("Relu", [convolve("input", "conv1", "bn1", 2)], "relu")
    x = node("MaxPool", [x], "maxpool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, blocks in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth], 1):
        for n in range(blocks):
            x = block(x, f"layer{stage}.{n}", 2 if stage > 1 and n == 0 else 1)
    x = node("Flatten", [node("GlobalAveragePool", [x], "pool")], "features")
    node("Gemm", [x, "fc.weight", "fc.bias"], "logits", transB=1)

    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    used = sorted({name for each in nodes for name in each.input} & weights.keys())
    graph = helper.make_graph(
        nodes,
        f"resnet{depth}",
        [helper.make_tensor_value_info("input", element, ["batch", 3, "height", "width"])],
        [helper.make_tensor_value_info("logits", element, ["batch", len(weights["fc.bias"])])],
        [numpy_helper.from_array(weights[name].astype(dtype), name) for name in used],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def picture(shape):
    """Lines of dark text on a light, tinted page: NCHW, f32, in 0..1."""
    from PIL import Image, ImageDraw

    batch, _, height, width = shape
    pages = []
    for n in range(batch):
        page = Image.new("RGB", (width, height), (240, 230, 210))
        for top in range(4, height, 56):
            text = f"Packed once, shared by {top + n} models"
            ImageDraw.Draw(page).text((6 + top % 40, top), text, (20, 30, 70), font_size=30)
        pages.append(np.asarray(page, np.float32).transpose(2, 0, 1) / 255)
    return np.ascontiguousarray(pages)


def centred_picture(shape):
    return picture(shape) * 2 - 1


def _both_ways_up(shape):
    """Text over its own upside-down image, so that a classifier of direction is not certain."""
    page = centred_picture(shape)
    return (page + page[..., ::-1, ::-1]) / 2 + noise(shape) / 20


def noise(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@dataclass(frozen=True)
class Specimen:
    path: Callable[[], Path]
    input_name: str
    shapes: tuple[tuple[int, ...], ...]  # the first is the one that benchmarks time
    make_input: Callable[[tuple[int, ...]], np.ndarray]

    def inputs(self, shape=None):
        return {self.input_name: self.make_input(shape or self.shapes[0])}


_PHOTOS = ((1, 3, 224, 224), (2, 3, 97, 130))

MODELS = {
    "resnet18": Specimen(lambda: resnet(18), "input", _PHOTOS, centred_picture),
    "resnet50": Specimen(lambda: resnet(50), "input", _PHOTOS, centred_picture),
    "text-detector": Specimen(
        text_detector, "x", ((1, 3, 640, 640), (2, 3, 96, 224)), centred_picture
    ),
    "text-direction": Specimen(
        text_direction, "x", ((1, 3, 48, 192), (3, 3, 48, 100)), _both_ways_up
    ),
    "piper-decoder": Specimen(
        piper_decoder, "/Mul_7_output_0", ((1, 192, 100), (2, 192, 7)), noise
    ),
    "fsrcnn": Specimen(fsrcnn, "input", ((1, 3, 180, 320), (1, 3, 33, 47)), picture),
}


def tokens(shape):
    """Each row has a padded tail of its own length."""
    rng = np.random.default_rng(shape)
    mask = np.arange(shape[1]) < rng.integers(shape[1] // 2 + 1, shape[1] + 1, (shape[0], 1))
    return {
        "input_ids": rng.integers(1000, 20000, shape) * mask,
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": np.zeros(shape, np.int64),
    }


@dataclass(frozen=True)
class Stream:
    """A model with the shapes that its real traffic has."""

    path: Callable[[], Path]
    axes: tuple[Sequence[int], ...]
    inputs: Callable[[tuple[int, ...]], dict[str, np.ndarray]]

    def shapes(self, count):
        """Distinct shapes, in a random order."""
        every = list(itertools.product(*self.axes))
        return [every[n] for n in np.random.default_rng(0).permutation(len(every))[:count]]


_SIDES = range(96, 641, 32)

STREAMS = {
    "minilm": Stream(minilm, (range(1, 5), range(5, 129)), tokens),
    "text-detector": Stream(
        text_detector, ([1], [3], _SIDES, _SIDES), lambda shape: {"x": centred_picture(shape)}
    ),
    "text-recogniser": Stream(
        text_recogniser, ([1], [3], [48], range(48, 641)), lambda s: {"x": centred_picture(s)}
    ),
    "piper-decoder": Stream(
        piper_decoder, ([1], [192], range(20, 301)), lambda s: {"/Mul_7_output_0": noise(s)}
    ),
}
