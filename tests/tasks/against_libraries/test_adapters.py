"""`pw.Encoder` takes texts to adapters on a published embedding model, as PEFT does."""

import numpy as np
import peft
import pytest
import torch
import transformers

import packwell as pw
from tests.tasks.against_libraries.samples import TEXTS

pytestmark = pytest.mark.libraries

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Returns the folder of a classifier's adapter, and PEFT's probabilities for the texts."""
    torch.manual_seed(0)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=3)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"], use_dora=True)
    model, folder = peft.get_peft_model(base, config).eval(), tmp_path_factory.mktemp("adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    tokens = tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
        model.save_pretrained(folder)
        return folder, model(**tokens).logits.softmax(-1).numpy()


def test_an_embedding_model_is_the_base_of_a_classifier(trained):
    folder, expected = trained
    cache = pw.WeightsCache()
    base = pw.Encoder(f"hf://{MINILM}", cache=cache)
    encoder = pw.Encoder(f"hf://{MINILM}", adapter=folder, labels=["a", "b", "c"], cache=cache)
    results = encoder.classify(TEXTS)
    np.testing.assert_allclose([each.probs for each in results], expected, rtol=0, atol=1e-4)
    assert [each.label for each in results] == ["abc"[best] for best in expected.argmax(1)]
    assert {each.key for each in base.model.entries} < {each.key for each in encoder.model.entries}


def test_another_published_base_needs_permission(trained):
    other, folder = "hf://cross-encoder/ms-marco-MiniLM-L6-v2", trained[0]
    with pytest.raises(pw.InvalidParameter, match=f"trained on {MINILM}"):
        pw.Encoder(other, adapter=folder)
    assert len(pw.Encoder(other, adapter=folder, allow_other_base=True).labels) == 3
