import gc
import weakref

import numpy as np
import pytest
from tokenizers import Tokenizer

import packwell as pw
from packwell.formats.huggingface.folder import LocalFolder
from packwell.tasks.inputs import Text
from packwell.tasks.text.tokenizer import TextTokenizer
from tests.tasks.folders import WORDS, sentence_files, text_folder


def tokenizer_of(folder, files=None, max_tokens=16):
    return TextTokenizer(
        LocalFolder(text_folder(folder, {"model.onnx": None} | (files or {}))), max_tokens
    )


def words(tokenizer, text):
    (tokens,) = tokenizer.encode([Text(text)])
    return " ".join(map(tokenizer.shared.backend.id_to_token, tokens.ids[1:-1]))


def copy_of(tokenizer):
    return Tokenizer.from_str(tokenizer.shared.backend.to_str())


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("max_tokens", [15, 16])
def test_texts_and_pairs_are_cut_as_the_library_cuts_them(tmp_path, side, max_tokens):
    tokenizer = tokenizer_of(
        tmp_path, {"tokenizer_config.json": {"truncation_side": side}}, max_tokens
    )
    library, rng = copy_of(tokenizer), np.random.default_rng(0)
    library.enable_truncation(max_tokens, direction=side)
    pieces = ["a ", "abb ", "c", "[MASK]", ":", " " * 150, "b" * 70]
    texts = ["a " * count for count in (0, 1, 6, 7, 8, 13, 14, 15)]
    texts += ["".join(rng.choice(pieces, count)) for count in (20, 21, 40, 40, 90)]
    for text in [Text(first, second) for first in texts for second in (None, *texts)]:
        (tokens,), expected = tokenizer.encode([text], spans=True), library.encode(*text)
        assert (tokens.ids.tolist(), tokens.types.tolist()) == (expected.ids, expected.type_ids)
        assert tokens.spans == expected.offsets[1 : expected.type_ids.count(0) - 1]
        whole = tokenizer.shared.backend.encode(*text)
        assert tokens.truncated == (len(whole) > max_tokens)


def test_little_of_a_long_text_is_read(tmp_path, monkeypatch):
    tokenizer, lengths = tokenizer_of(tmp_path), []
    backend = tokenizer.shared.backend

    class Counting:
        def encode(self, text, **options):
            lengths.append(len(text))
            return backend.encode(text, **options)

        def encode_batch(self, texts, **options):
            return [self.encode(text, **options) for text in texts]

    monkeypatch.setattr(tokenizer.shared, "backend", Counting())
    long = "a b " * 2_500_000
    results = tokenizer.encode([Text(long), Text("c " * 30, long)])
    assert [len(tokens.ids) for tokens in results] == [16, 16]
    assert sum(lengths) < 2000
    with pytest.raises(pw.TooLarge, match="long runs"):
        tokenizer.encode([Text(" " * 10_000_000)])
    assert sum(lengths) < 500_000


def test_a_tokenizer_that_was_saved_again_is_shared(tmp_path):
    saved = copy_of(base := tokenizer_of(tmp_path / "base"))
    saved.enable_padding()
    saved.enable_truncation(8)
    again = tokenizer_of(tmp_path / "again", {"tokenizer.json": saved.to_str(pretty=True)})
    assert again.shared is base.shared


def test_models_share_a_tokenizer_by_content_until_the_last_goes(tmp_path):
    vocabulary = {"vocab.txt": "\n".join([*WORDS, "shared"])}
    shorter = {"tokenizer_config.json": {"model_max_length": 8, "name_or_path": "other"}}
    cased = {"tokenizer_config.json": {"do_lower_case": False}}
    one, two, other = (
        tokenizer_of(tmp_path / str(n), vocabulary | files)
        for n, files in enumerate([{}, shorter, cased])
    )
    assert one.shared is two.shared is not other.shared
    assert (one.max_tokens, two.max_tokens) == (16, 8)
    assert (words(one, "B"), words(other, "B")) == ("b", "B")
    shared = weakref.ref(one.shared)
    del one, two
    gc.collect()
    assert shared() is None


def test_the_padding_and_the_length_in_tokenizer_json_are_ignored(tmp_path):
    saved = copy_of(tokenizer_of(tmp_path))
    saved.enable_truncation(4)
    saved.enable_padding(length=12)
    assert words(tokenizer_of(tmp_path, {"tokenizer.json": saved.to_str()}), "a b c") == "a b c"


def test_the_settings_of_sentence_transformers(tmp_path):
    files = sentence_files() | {
        "tokenizer_config.json": {"do_lower_case": False, "model_max_length": 1e30},
        "sentence_bert_config.json": {"do_lower_case": True, "max_seq_length": 5},
    }
    tokenizer = tokenizer_of(tmp_path, files)
    assert words(tokenizer, "B a c c") == "b a c"
    assert tokenizer.prompt_tokens("query: ") == 3


def test_a_vocabulary_from_windows_with_added_tokens(tmp_path):
    files = {"vocab.txt": "\ufeff" + "\r\n".join(WORDS), "added_tokens.json": {"cab": len(WORDS)}}
    assert words(tokenizer_of(tmp_path, files), "[PAD] ab CAB") == "[PAD] a ##b cab"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"vocab.txt": None}, "no tokenizer.json"),
        ({"vocab.txt": b"\xff\xfe"}, "vocab.txt"),
        ({"tokenizer.json": "{"}, "tokenizer.json"),
        ({"tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["a.B"]}}}, "own code"),
        ({"tokenizer_config.json": {"tokenizer_class": "BertJapaneseTokenizer"}}, "Japanese"),
        ({"tokenizer_config.json": {"do_lower_case": [1]}}, "do_lower_case"),
        ({"tokenizer_config.json": {"cls_token": None}}, "unnamed"),
        ({"tokenizer_config.json": {"unk_token": None}}, "unnamed"),
        ({"tokenizer_config.json": {"model_max_length": 2}}, "no room"),
        ({"tokenizer_config.json": {"model_max_length": float("nan")}}, "model_max_length"),
        (sentence_files() | {"sentence_bert_config.json": {"query_length": 8}}, "query_length"),
        (
            sentence_files() | {"config_sentence_transformers.json": {"default_prompt_name": "x"}},
            "default_prompt_name",
        ),
    ],
)
def test_refused_tokenizers(tmp_path, files, message):
    with pytest.raises(pw.Error, match=message):
        tokenizer_of(tmp_path, files)
