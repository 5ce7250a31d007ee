"""Published checkpoints of the text families give their library's numbers, from token ids."""

from pathlib import Path

import pytest
import torch
import transformers

from tests.formats.huggingface.against_libraries.checks import TEXT_CLASSES, assert_close
from tests.formats.huggingface.folders import load, text_inputs
from tests.support import zoo

pytestmark = pytest.mark.large

TEXTS = [
    "Yes.",
    "The film starts slowly, but its last hour is a delight.",
    " ".join(f"On day {day} the ferry left {day % 7} minutes late." for day in range(90)),
]


@pytest.mark.parametrize(
    ("repository", "more_files"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", []),
        ("sentence-transformers/all-mpnet-base-v2", ["modules.json", "1_Pooling/config.json"]),
        ("answerdotai/ModernBERT-base", []),
    ],
)
@torch.no_grad()
def test_published_model(repository, more_files):
    for name in [*more_files, "config.json", "model.safetensors"]:
        path = Path(zoo.from_hub(repository, name)).parent
    model, task = load(path)
    assert model.rare_path == ()
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    ids = tokenizer(TEXTS, truncation=True, max_length=task.text.max_tokens)["input_ids"]
    reference = TEXT_CLASSES[task.kind].from_pretrained(path, dtype=torch.float32)
    outputs = [reference(torch.tensor([each])) for each in ids]
    if task.kind == "embedding":
        expected = torch.cat([output.last_hidden_state.mean(1) for output in outputs])
    else:
        expected = torch.cat([output.logits for output in outputs])
    if "modules.json" in more_files:
        expected = torch.nn.functional.normalize(expected)
    (actual,) = model.run(text_inputs(task, ids)).values()
    assert_close(actual, expected)
