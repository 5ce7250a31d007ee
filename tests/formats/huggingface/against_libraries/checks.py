"""Saves small random models with transformers, and compares packwell's graphs with them."""

import numpy as np
import torch
import transformers

from tests.formats.huggingface.folders import load, text_inputs

VOCABULARY = 120
TEXT_CLASSES = {
    "embedding": transformers.AutoModel,
    "sequence_classification": transformers.AutoModelForSequenceClassification,
    "token_classification": transformers.AutoModelForTokenClassification,
}


def random_model(model_class, model_type, seed=0, **settings):
    """Every parameter is random, since a bias of 0 or a scale of 1 would hide its absence."""
    torch.manual_seed(seed)
    model = model_class.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            fan_in = parameter[0].numel() if parameter.ndim > 1 else 16
            parameter.add_(torch.randn_like(parameter) / fan_in**0.5)
    return model.eval()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.asarray(expected), rtol=0, atol=1e-4)


@torch.no_grad()
def check_text_model(reference, path, kind, lengths=(9, 1, 70, 30)):
    """Saves a model, and compares it with the library on sequences alone and in one batch."""
    reference.save_pretrained(path)
    model, task = load(path)
    assert (task.kind, model.rare_path) == (kind, ())
    rng = np.random.default_rng(0)
    ids = [rng.integers(3, VOCABULARY, length) for length in (*lengths, task.text.max_tokens)]
    types = [rng.integers(0, 2, len(sequence)) for sequence in ids]
    references = []
    for own_ids, own_types in zip(ids, types, strict=True):
        feeds = {"input_ids": torch.tensor(own_ids)[None]}
        if task.text.has_token_types:
            feeds["token_type_ids"] = torch.tensor(own_types)[None]
        output = reference(**feeds)
        expected = output.last_hidden_state.mean(1) if kind == "embedding" else output.logits
        (actual,) = model.run(text_inputs(task, [own_ids], [own_types])).values()
        assert_close(actual, expected.reshape(actual.shape))
        references.append(expected.reshape(actual.shape))
    (together,) = model.run(text_inputs(task, ids, types)).values()
    assert_close(together, np.concatenate(references))
