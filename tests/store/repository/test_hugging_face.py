"""A model folder says why it leaves a Hugging Face folder out, and finds a tenant's tokenizer."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import packwell as pw
from tests.formats.huggingface.small_bert import CONFIG, adapter_folder, bert_folder, tensors
from tests.store.loading.test_folders import pipeline
from tests.tasks.folders import WORDS, write


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"config.json": CONFIG, "pytorch_model.bin": "x"}, "no pickle"),
        ({"config.json": {"model_type": "gpt2"}, "model.safetensors": "x"}, "model_type 'gpt2'"),
    ],
)
@pytest.mark.parametrize("place", ["net", "net/2"])
def test_a_folder_that_cannot_be_served_is_listed(store, tmp_path, place, files, words):
    write(tmp_path / "models" / place, files)
    (result,) = store.sync_models(tmp_path / "models")
    assert (result.action, words in result.reason) == ("unsupported", True)


def test_a_whole_model_takes_no_options(store, tmp_path):
    write(bert_folder(tmp_path / "models/net"), {"packwell.json": {"labels": ["a"]}})
    (result,) = store.sync_models(tmp_path / "models")
    assert "only for an adapter" in str(result.error)


def test_a_tenant_with_added_tokens_above_its_versions(store, tmp_path):
    words = [*WORDS, *(f"unused{n}" for n in range(len(WORDS), 40)), "zorblax"]
    vocabulary = {"vocab.txt": "\n".join(words)}
    base = bert_folder(tmp_path / "models/encoder")
    tenant = adapter_folder(tmp_path / "models/acme/1", labels=0)
    write(tenant.parent, vocabulary)
    store.sync_models(base.parent)
    with pytest.raises(pw.InvalidParameter, match="tokens were added"):
        pipeline(store, "acme").embed("zorblax")

    name, file = "embeddings.word_embeddings.weight", tenant / "adapter_model.safetensors"
    table = tensors()[name]
    resized = np.vstack([table, table[WORDS.index("a")]])
    save_file(load_file(file) | {f"base_model.model.{name}": resized}, file)
    store.sync_models(base.parent)
    added, same = pipeline(store, "acme").embed(["zorblax", "a"])
    np.testing.assert_array_equal(added, same)
