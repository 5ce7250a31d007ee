"""Loads a folder's tokenizer, once for all models whose tokenizers have the same content."""

import reprlib
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from blake3 import blake3
from tokenizers import AddedToken, Tokenizer, models, normalizers

from packwell.errors import Error, InvalidParameter, UnsupportedParameter
from packwell.formats.huggingface.folder import Folder
from packwell.locks import fork_safe_lock
from packwell.tasks.text.classes import CLASS_OF_FAMILY, CLASSES, TokenizerClass, normalizer_steps
from packwell.tasks.text.config import CallConfig, Token, TokenizerConfig, read_tokenizer_config
from packwell.tasks.text.template import Template

# These hold the vocabulary of a folder with no tokenizer.json.
_VOCABULARIES = {"WordPiece": ("vocab.txt",), "BPE": ("vocab.json", "merges.txt")}


class SharedTokenizer:
    """Holds a tokenizer that neither pads nor cuts. It never changes, so threads may share it."""

    def __init__(self, backend: Tokenizer, config: TokenizerConfig) -> None:
        self.cuts_left = (backend.truncation or {}).get("direction") == "left"
        backend.no_truncation()
        backend.no_padding()
        backend.decoder = None  # Nothing is decoded, so tokenizers may differ in it.
        self.backend = backend
        self.single, self.pair = Template.of(backend, 1), Template.of(backend, 2)
        self.special_ids = {backend.token_to_id(t.content) for t in config.special_tokens()}

    def content_key(self) -> object:
        """Return a key that two tokenizers share only if they give the same tokens."""
        digest = blake3(self.backend.to_str().encode()).digest()
        splits_special = self.backend.encode_special_tokens
        return digest, splits_special, self.cuts_left, frozenset(self.special_ids)


_lock = fork_safe_lock()
_loaded: weakref.WeakValueDictionary[object, SharedTokenizer] = weakref.WeakValueDictionary()


def class_name(config: CallConfig, model_config: dict[str, Any]) -> str:
    """Return the row of `CLASSES` that transformers would choose for a folder."""
    if config.auto_map:
        raise UnsupportedParameter(
            "tokenizer_config.json has an auto_map, which names a tokenizer's own code, and that "
            "is never run: use a model with one of transformers' own tokenizers"
        )
    family = str(model_config.get("model_type"))
    named = config.tokenizer_class or model_config.get("tokenizer_class")
    if not named or family == "modernbert":  # Many of that family name a class that is wrong.
        return CLASS_OF_FAMILY.get(family, "TokenizersBackend")
    if (name := str(named).removesuffix("Fast")) not in CLASSES:
        raise UnsupportedParameter(
            f"the tokenizer_class {reprlib.repr(named)} is not supported. If tokenizer.json "
            "describes the whole tokenizer, set tokenizer_class to PreTrainedTokenizerFast"
        )
    return name


def load_tokenizer(folder: Folder, name: str, lower_case: bool) -> SharedTokenizer:
    """Return the tokenizer of class `name`. With `lower_case`, it first lowers every text."""
    row = CLASSES[name]
    config = read_tokenizer_config(folder, row.defaults)
    files = {file: folder.map(file).data for file in _vocabulary_files(folder, row)}
    digests = tuple(blake3(content).digest() for content in files.values())
    key = (name, lower_case, config.model_dump_json(), digests)
    with _lock:
        if (shared := _loaded.get(key)) is not None:
            return shared
    with refusing(f"cannot load the tokenizer of {' and '.join(files)}"):
        backend = _read_vocabulary(folder, files)
        _configure(backend, row, config, lower_case)
        shared = SharedTokenizer(backend, config)
    # Files that were saved again have other bytes, though they mostly describe the same tokenizer.
    content = shared.content_key()
    with _lock:
        shared = _loaded[key] = _loaded.setdefault(content, shared)
    return shared


@contextmanager
def refusing(context: str) -> Iterator[None]:
    """Translate the errors of `tokenizers`, which are plain exceptions or Rust's panics."""
    try:
        yield
    except Error:
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise InvalidParameter(f"{context}: {str(error)[:300]}") from error


def _vocabulary_files(folder: Folder, row: TokenizerClass) -> tuple[str, ...]:
    for files in (("tokenizer.json",), _VOCABULARIES.get(row.model or "", ())):
        if files and all(map(folder.has, files)):
            return files
    raise InvalidParameter(
        "the model's folder has no tokenizer.json: write it there with "
        "AutoTokenizer.from_pretrained(...).save_pretrained(folder)"
    )


def _read_vocabulary(folder: Folder, files: dict[str, memoryview]) -> Tokenizer:
    if "tokenizer.json" in files:
        return Tokenizer.from_buffer(bytes(files["tokenizer.json"]))
    if "vocab.txt" in files:
        words = {word: index for index, word in enumerate(_lines(files["vocab.txt"]))}
        return Tokenizer(models.WordPiece(words))
    lines = [line for line in _lines(files["merges.txt"]) if not line.startswith("#version")]
    merges: list[Any] = [tuple(line.split(" ")) for line in lines if line]
    return Tokenizer(models.BPE(folder.settings("vocab.json"), merges))


def _lines(content: memoryview) -> list[str]:
    """Split at line feeds alone, since a token may hold any other of Unicode's line breaks."""
    lines = str(content, "utf-8-sig").removesuffix("\n").split("\n")
    return [line.removesuffix("\r") for line in lines]


def _configure(
    backend: Tokenizer, row: TokenizerClass, config: TokenizerConfig, lower_case: bool
) -> None:
    if row.model not in (None, model := type(backend.model).__name__):
        raise InvalidParameter(
            f"tokenizer.json holds a {model} model, and the folder's tokenizer_class needs a "
            f"{row.model}. To use the file as it is, set that to PreTrainedTokenizerFast"
        )
    if model == "BPE":
        backend.model.dropout = None  # It would split words at random.
    if row.split:
        row.split(backend, config)
    backend.add_tokens([_added(token) for _, token in sorted(config.added_tokens_decoder.items())])
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([_added(t) for t in config.special_tokens() if t.content not in known])
    if row.join:
        row.join(backend, config)
    backend.encode_special_tokens = config.split_special_tokens
    steps = normalizer_steps(backend)
    if lower_case and not any(isinstance(step, normalizers.Lowercase) for step in steps):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])


def _added(token: Token) -> AddedToken:
    normalized = not token.special if token.normalized is None else token.normalized
    return AddedToken(**token.model_dump(exclude={"normalized"}), normalized=normalized)
