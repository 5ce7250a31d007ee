"""A folder that cannot give its library's answer is refused with a message that names the cause."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import packwell as pw
from packwell_kernels.codegen import compiler
from tests.formats.huggingface.folders import load, text_inputs
from tests.formats.huggingface.small_bert import CONFIG, tensors

TRANSFORMER = {"type": "sentence_transformers.models.Transformer", "path": ""}
POOLING = {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    save_file(tensors(), tmp_path / "model.safetensors")
    return tmp_path


def embed(path, ids=((1, 2, 3), (4, 5))):
    model, task = load(path)
    return model.run(text_inputs(task, ids))["embedding"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'.*builds only bert, .*export"),
        ({"model_type": ["bert"]}, "model_type"),
        ({"auto_map": {"AutoModel": "modeling.Own"}}, "own code"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type to 'relative_key'"),
        ({"is_decoder": True}, "is_decoder"),
        ({"hidden_act": "mish"}, "hidden_act to 'mish': it must be one of gelu"),
        ({"quantization_config": {"load_in_8bit": True}}, "quantization_config"),
        ({"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ({"hidden_size": 0}, "hidden_size to 0"),
        ({"num_attention_heads": 5}, "num_attention_heads"),
        ({"num_hidden_layers": 1 << 23}, "no tensor 'encoder.layer.1.attention.self.query.weight'"),
        ({"vocab_size": 41}, r"word_embeddings.weight' has the shape \[40, 32\]"),
        ({"architectures": ["BertForSequenceClassification"]}, "no tensor 'pooler.dense.weight'"),
        ({"architectures": ["BertForTokenClassification"], "id2label": {"1": "a"}}, "id2label"),
    ],
)
def test_settings(path, settings, message):
    (path / "config.json").write_text(json.dumps(CONFIG | settings))
    with pytest.raises(pw.Error, match=message):
        load(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(path, encoding):
    expected = embed(path)
    (path / "config.json").write_text(json.dumps(CONFIG, indent=2), encoding, newline="\r\n")
    np.testing.assert_array_equal(embed(path), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[:-1], "damaged: it is not as long"),
        (lambda content: content[:100], "damaged: it does not start"),
        (lambda content: content.replace(b'"shape"', b'"sharp"'), "damaged: its header"),
        (lambda content: content.replace(b'"F32"', b'"F16"'), "damaged: the bytes of"),
        (lambda content: content.replace(b'"F32"', b'"I32"'), "is 'I32': save the model in f32"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda _: b"", "is empty"),
    ],
)
def test_a_damaged_file(path, change, message):
    file = path / "model.safetensors"
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(pw.Error, match=message):
        load(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("pytorch_model.bin", "", "no pickle"),
        ("model.safetensors.index.json", {"weight_map": {"a": "../other"}}, "no file within"),
        ("model.safetensors.index.json", {"weight_map": {"a": "absent"}}, "no file 'absent'"),
        ("model.safetensors.index.json", {}, "weight_map"),
    ],
)
def test_other_files_in_place_of_the_weights(path, name, content, message):
    (path / "model.safetensors").unlink()
    (path / name).write_text(json.dumps(content))
    with pytest.raises(pw.Error, match=message):
        load(path)


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([TRANSFORMER, {"type": "own.Pooling", "path": ""}], "own code"),
        ([TRANSFORMER, POOLING | {"path": "absent"}], "no file 'absent/config.json'"),
        ([TRANSFORMER, POOLING, POOLING | {"type": "sentence_transformers.LSTM"}], "'LSTM'"),
        ([TRANSFORMER | {"path": "0_Transformer"}], "subfolder"),
        ({"type": 1}, "each module's type and path"),
    ],
)
def test_modules(path, modules, message):
    (path / "1_Pooling").mkdir()
    (path / "1_Pooling/config.json").write_text("{}")
    (path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(pw.Error, match=message):
        load(path)


@pytest.mark.parametrize("ids", [[[1, 40]], [[1] * 41]])
def test_a_token_or_a_position_outside_its_table_is_an_error(path, ids):
    with pytest.raises(pw.InvalidParameter, match=r"past the model|index 40 is outside"):
        embed(path, ids)


def test_a_run_compiles_nothing(path):
    model, task = load(path)
    kernels = compiler.loaded.kernels
    for lengths in ([3], [7, 2], [30] * 9):
        model.run(text_inputs(task, [[1] * length for length in lengths]))
    assert compiler.loaded.kernels == kernels
