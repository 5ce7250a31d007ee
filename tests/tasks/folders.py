"""Small model folders whose answers a test can work out, and published folders."""

import io
import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from tests.support.zoo import download_failure

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "##b", "query", ":", "B"]
TABLE = np.random.default_rng(0).standard_normal((len(WORDS), 4), np.float32)


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def _graph(nodes, inputs, output, constants):
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info(*each) for each in inputs],
        [helper.make_tensor_value_info(output[0], TensorProto.FLOAT, output[1])],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    onnx.checker.check_model(model)
    return model.SerializeToString()


def text_graph(output="last_hidden_state", table=TABLE, summed=False, shape=(None, None)):
    """A graph that looks each token up in `table`, and may sum those that the mask leaves."""
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["rows"]),
        helper.make_node("Cast", ["attention_mask"], ["mask"], to=TensorProto.FLOAT),
        helper.make_node("Unsqueeze", ["mask", "last"], ["column"]),
        helper.make_node("Mul", ["rows", "column"], ["masked" if summed else output]),
    ]
    if summed:
        nodes.append(helper.make_node("ReduceSum", ["masked", "tokens"], [output], keepdims=0))
    inputs = [(name, TensorProto.INT64, shape) for name in ("input_ids", "attention_mask")]
    constants = {"table": table, "last": np.array([2]), "tokens": np.array([1])}
    return _graph(nodes, inputs, (output, [*shape[: 2 - summed], table.shape[1]]), constants)


def text_folder(folder, files=None, **config):
    """A folder with a BERT tokenizer for `WORDS`, and room for 16 tokens."""
    defaults = {
        "config.json": {"model_type": "bert", "max_position_embeddings": 16} | config,
        "vocab.txt": "\n".join(WORDS) + "\n",
        "model.onnx": text_graph(),
    }
    return write(folder, {k: v for k, v in (defaults | (files or {})).items() if v is not None})


def sentence_files(*later, pooling=None):
    kinds = enumerate(["Transformer", "Pooling", *later])
    modules = [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in kinds
    ]
    return {"modules.json": modules, "1_Pooling/config.json": pooling or {"pooling_mode": "mean"}}


def picture_folder(folder, **processor):
    """A folder whose logits are the means of the red, the green and the blue."""
    mean = helper.make_node("ReduceMean", ["pixel_values"], ["logits"], axes=[2, 3], keepdims=0)
    pixels = ("pixel_values", TensorProto.FLOAT, [None, 3, None, None])
    config = {
        "model_type": "vit",
        "architectures": ["ViTForImageClassification"],
        "id2label": dict(enumerate(["red", "green", "blue"])),
    }
    files = {
        "config.json": config,
        "preprocessor_config.json": {"size": 8} | processor,
        "model.onnx": _graph([mean], [pixels], ("logits", [None, 3]), {}),
    }
    return write(folder, files)


def feature_graph(output):
    """A graph whose feature maps are the picture's channels."""
    shape = [None, 3, None, None]
    same = helper.make_node("Identity", ["pixel_values"], [output])
    return _graph([same], [("pixel_values", TensorProto.FLOAT, shape)], (output, shape), {})


def photo(width, height, seed=0):
    """Smooth patches of colour."""
    patches = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(patches).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def published_settings(repository):
    """A published folder with no weights."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=["*.json", "*.txt"]))
    except Exception as error:
        raise download_failure(f"cannot download {repository}: {error}") from error
