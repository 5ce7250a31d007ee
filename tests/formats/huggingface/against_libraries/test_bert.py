"""The BERT families, the forms of a checkpoint, and sentence-transformers' modules."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from sentence_transformers.base.modules import Dense, Normalize
from sentence_transformers.sentence_transformer.modules import Pooling

from tests.formats.huggingface.against_libraries.checks import (
    TEXT_CLASSES,
    VOCABULARY,
    assert_close,
    check_text_model,
    random_model,
)
from tests.formats.huggingface.folders import load, text_inputs

pytestmark = pytest.mark.libraries

SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 70,
    "max_position_embeddings": 140,
    "num_labels": 3,
}
IDS = [[5, 6, 7, 8, 9], [10, 11, 1, 12], [20, 21]]


@pytest.mark.parametrize("kind", TEXT_CLASSES)
@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta", "camembert"])
def test_each_head(model_type, kind, tmp_path):
    check_text_model(random_model(TEXT_CLASSES[kind], model_type, **SMALL), tmp_path, kind)


@pytest.mark.parametrize("activation", ["gelu_new", "gelu_fast", "relu", "silu"])
def test_other_settings(activation, tmp_path):
    settings = SMALL | {"hidden_act": activation, "layer_norm_eps": 0.1, "num_attention_heads": 3}
    check_text_model(
        random_model(transformers.AutoModel, "bert", **settings), tmp_path, "embedding"
    )


def hidden_states(reference):
    with torch.no_grad():
        return [reference(torch.tensor([ids])).last_hidden_state for ids in IDS]


def embeddings(path, prompt_tokens=0):
    model, task = load(path)
    return model.run(text_inputs(task, IDS, None, prompt_tokens))["embedding"]


def means(reference):
    return torch.cat([hidden.mean(1) for hidden in hidden_states(reference)])


def test_a_padding_token_within_a_text_takes_no_position(tmp_path):
    reference = random_model(transformers.AutoModel, "roberta", **SMALL)
    reference.save_pretrained(tmp_path)
    assert_close(embeddings(tmp_path), means(reference))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_shards_of_each_type(dtype, tmp_path):
    reference = random_model(transformers.AutoModel, "bert", **SMALL).to(dtype)
    reference.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_close(embeddings(tmp_path), means(reference.float()))


def test_old_names_under_the_prefix_of_a_masked_language_model(tmp_path):
    reference = random_model(transformers.AutoModelForMaskedLM, "bert", **SMALL)
    reference.save_pretrained(tmp_path)
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.copy()
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert_close(embeddings(tmp_path), means(reference.bert))


def save_modules(path, modules):
    listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for number, module in enumerate(modules, 1):
        (path / str(number)).mkdir()
        module.save(str(path / str(number)))
        kind = type(module)
        listed.append({"type": f"{kind.__module__}.{kind.__name__}", "path": str(number)})
    (path / "modules.json").write_text(json.dumps(listed))


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("modes", [*Pooling.POOLING_MODES, ("lasttoken", "mean", "cls")], ids=str)
@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_pooling_dense_and_normalize(model_type, modes, include_prompt, tmp_path):
    reference = random_model(transformers.AutoModel, model_type, **SMALL)
    reference.save_pretrained(tmp_path)
    pooling = Pooling(48, modes, include_prompt)
    modules = [pooling, Dense(pooling.pooling_output_dimension, 20, use_residual=True)]
    modules += [Dense(20, 20, False, torch.nn.Identity(), use_residual=True), Normalize()]
    save_modules(tmp_path, modules)
    expected = []
    for hidden in hidden_states(reference):  # The last text is nothing but its prompt.
        features = {"token_embeddings": hidden, "prompt_length": 2}
        with torch.no_grad():
            expected.append(torch.nn.Sequential(*modules)(features)["sentence_embedding"])
    assert_close(embeddings(tmp_path, 2), np.concatenate(expected))
