"""Token ids beside `AutoTokenizer`, for each class of tokenizer."""

import json

import pytest
from transformers import AutoTokenizer

from packwell.formats.huggingface.folder import LocalFolder
from packwell.tasks.inputs import Text
from packwell.tasks.text.tokenizer import TextTokenizer
from tests.tasks.against_libraries.samples import PAIRS, TEXTS
from tests.tasks.folders import published_settings, write

pytestmark = pytest.mark.libraries

MINILM, ROBERTA = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"
XLM = "FacebookAI/xlm-roberta-base"


def check(folder, max_tokens=128):
    ours, theirs = (
        TextTokenizer(LocalFolder(folder), max_tokens),
        AutoTokenizer.from_pretrained(folder),
    )
    options = {"truncation": True, "max_length": ours.max_tokens, "return_offsets_mapping": True}
    for item in [*TEXTS, *PAIRS]:
        expected = {name: rows[0] for name, rows in theirs([item], **options).items()}
        if not expected["input_ids"]:
            continue
        text = Text(item) if isinstance(item, str) else Text(*item)
        (tokens,) = ours.encode([text], spans=True)
        assert tokens.ids.tolist() == expected["input_ids"], text.first[:30]
        assert tokens.types.tolist() == expected.get("token_type_ids", [0] * len(tokens.ids))
        assert tokens.spans == expected["offset_mapping"][tokens.first :][: len(tokens.spans)]


@pytest.mark.parametrize(
    "repository",
    [
        MINILM,
        ROBERTA,
        XLM,
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "dslim/bert-base-NER",
        "answerdotai/ModernBERT-base",
    ],
)
def test_published_tokenizers(repository):
    check(published_settings(repository))


def small_unigram(content):
    """Keep the commonest pieces, since a quarter of a million take seconds to load."""
    saved = json.loads(content)
    saved["model"]["vocab"] = saved["model"]["vocab"][:8000]
    saved["added_tokens"] = [token for token in saved["added_tokens"] if token["id"] < 8000]
    return saved


@pytest.mark.parametrize(
    ("repository", "names", "family", "settings"),
    [
        (MINILM, ["tokenizer.json"], "bert", {"do_lower_case": False, "truncation_side": "left"}),
        (MINILM, ["vocab.txt"], "bert", {"strip_accents": False, "tokenize_chinese_chars": False}),
        (MINILM, ["vocab.txt"], "bert", {"additional_special_tokens": ["quick brown"]}),
        (MINILM, ["tokenizer.json"], "bert", {"split_special_tokens": True}),
        (MINILM, ["tokenizer.json"], "bert", {"tokenizer_class": "DistilBertTokenizerFast"}),
        (MINILM, ["tokenizer.json"], "bert", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        (MINILM, ["tokenizer.json"], "electra", {}),
        (MINILM, ["vocab.txt"], "mpnet", {}),
        (ROBERTA, ["vocab.json", "merges.txt"], "roberta", {"add_prefix_space": True}),
        (ROBERTA, ["tokenizer.json"], "qwen3", {}),
        (ROBERTA, ["vocab.json", "merges.txt"], "qwen3", {}),
        (XLM, ["tokenizer.json"], "xlm-roberta", {"add_prefix_space": False}),
        (XLM, ["tokenizer.json"], "camembert", {}),
        (XLM, ["tokenizer.json"], "deberta-v2", {"unk_token": "<unk>"}),
        (
            XLM,
            ["tokenizer.json"],
            "deberta-v2",
            {"unk_token": "<unk>", "do_lower_case": True, "split_by_punct": True},
        ),
    ],
)
def test_classes_and_settings(tmp_path, repository, names, family, settings):
    files = {name: (published_settings(repository) / name).read_bytes() for name in names}
    if repository == XLM:
        files["tokenizer.json"] = small_unigram(files["tokenizer.json"])
    files |= {"config.json": {"model_type": family}, "tokenizer_config.json": settings}
    check(write(tmp_path, files), 63)
