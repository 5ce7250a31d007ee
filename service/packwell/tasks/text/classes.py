"""The tokenizer classes of transformers, as a table.

Such a class takes only the vocabulary from tokenizer.json. It sets up the other stages itself, by
tokenizer_config.json, which therefore wins where the two files disagree.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, processors

from packwell.errors import InvalidParameter
from packwell.tasks.text.config import Token, TokenizerConfig

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _split_as_bert(tokenizer: Tokenizer, config: TokenizerConfig) -> None:
    if config.unk_token is None:
        raise InvalidParameter("tokenizer_config.json leaves the unk_token unnamed")
    tokenizer.model.unk_token = config.unk_token.content
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.tokenize_chinese_chars,
        strip_accents=config.strip_accents,
        lowercase=bool(config.do_lower_case),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()


def _split_as_roberta(tokenizer: Tokenizer, config: TokenizerConfig) -> None:
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(bool(config.add_prefix_space))


def _split_as_xlm_roberta(tokenizer: Tokenizer, config: TokenizerConfig) -> None:
    tokenizer.normalizer = _character_map(tokenizer)
    spaces = pre_tokenizers.Metaspace("▁", "always" if config.add_prefix_space else "never")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), spaces])


def _split_as_deberta(tokenizer: Tokenizer, config: TokenizerConfig) -> None:
    steps: list[Any] = [normalizers.Lowercase()] if config.do_lower_case else []
    strip = normalizers.Strip(left=False, right=True)
    if character_map := _character_map(tokenizer):
        steps += [character_map, strip, normalizers.Replace(Regex(" {2,}"), " ")]
    else:
        steps += [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]
    tokenizer.normalizer = normalizers.Sequence(steps)
    splits: list[Any] = [pre_tokenizers.Punctuation()] if config.split_by_punct else []
    splits.append(pre_tokenizers.Metaspace("▁", "always" if config.add_prefix_space else "first"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)


def _split_as_qwen(tokenizer: Tokenizer, config: TokenizerConfig) -> None:
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(bool(config.add_prefix_space), use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])


def normalizer_steps(tokenizer: Tokenizer) -> list[Any]:
    normalizer: Any = tokenizer.normalizer
    if type(normalizer).__name__ == "Sequence":
        return list(normalizer)
    return [] if normalizer is None else [normalizer]


def _character_map(tokenizer: Tokenizer) -> Any:
    """Return the normalizer that came from a SentencePiece model, or None."""
    steps = normalizer_steps(tokenizer)
    return next((step for step in steps if isinstance(step, normalizers.Precompiled)), None)


def _with_id(tokenizer: Tokenizer, token: Token | None) -> tuple[str, int]:
    if token is None or (index := tokenizer.token_to_id(token.content)) is None:
        raise InvalidParameter("tokenizer_config.json leaves the first or the last token unnamed")
    return token.content, index


def _join_as_bert(tokenizer: Tokenizer, config: TokenizerConfig) -> None:
    ends = _with_id(tokenizer, config.sep_token), _with_id(tokenizer, config.cls_token)
    tokenizer.post_processor = processors.BertProcessing(*ends)


def _join_as_roberta(tokenizer: Tokenizer, config: TokenizerConfig) -> None:
    ends = _with_id(tokenizer, config.sep_token), _with_id(tokenizer, config.cls_token)
    tokenizer.post_processor = processors.RobertaProcessing(
        *ends, config.trim_offsets, bool(config.add_prefix_space)
    )


def _join_as_xlm_roberta(tokenizer: Tokenizer, config: TokenizerConfig) -> None:
    ends = _with_id(tokenizer, config.eos_token), _with_id(tokenizer, config.bos_token)
    tokenizer.post_processor = processors.RobertaProcessing(*ends, trim_offsets=False)


Stage = Callable[[Tokenizer, TokenizerConfig], None]


@dataclass(frozen=True)
class TokenizerClass:
    """Says how a class splits texts and adds special tokens. None leaves that to tokenizer.json."""

    model: str | None = None
    split: Stage | None = None
    join: Stage | None = None
    defaults: dict[str, Any] = field(default_factory=dict)
    gives_token_types: bool = False


def _tokens(**contents: str) -> dict[str, Any]:
    return {f"{name}_token": content for name, content in contents.items()}


_BRACKETS = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ANGLES = _tokens(
    bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>"
)
_GREEDY_MASK = {"mask_token": {"content": "<mask>", "lstrip": True}}
_LOWER_CASE, _PREFIX_SPACE = {"do_lower_case": True}, {"add_prefix_space": True}
_END_OF_TEXT = "<|endoftext|>"

AS_SAVED = TokenizerClass()
_BERT = TokenizerClass("WordPiece", _split_as_bert, _join_as_bert, _BRACKETS | _LOWER_CASE, True)
_XLM_ROBERTA = TokenizerClass(
    "Unigram", _split_as_xlm_roberta, _join_as_xlm_roberta, _ANGLES | _PREFIX_SPACE
)

CLASSES = {
    "PreTrainedTokenizer": AS_SAVED,
    "TokenizersBackend": AS_SAVED,
    "BertTokenizer": _BERT,
    "ElectraTokenizer": _BERT,
    "DistilBertTokenizer": replace(_BERT, gives_token_types=False),
    "MPNetTokenizer": TokenizerClass(
        "WordPiece",
        _split_as_bert,
        _join_as_roberta,
        _ANGLES | _GREEDY_MASK | _LOWER_CASE | _tokens(unk="[UNK]"),
    ),
    "RobertaTokenizer": TokenizerClass("BPE", _split_as_roberta, _join_as_roberta, _ANGLES),
    "XLMRobertaTokenizer": _XLM_ROBERTA,
    "CamembertTokenizer": replace(_XLM_ROBERTA, defaults=_XLM_ROBERTA.defaults | _GREEDY_MASK),
    "DebertaV2Tokenizer": TokenizerClass(
        "Unigram",
        _split_as_deberta,
        _join_as_bert,
        _BRACKETS | _PREFIX_SPACE | _tokens(bos="[CLS]", eos="[SEP]"),
        True,
    ),
    "Qwen2Tokenizer": TokenizerClass(
        "BPE", _split_as_qwen, None, _tokens(eos=_END_OF_TEXT, unk=_END_OF_TEXT, pad=_END_OF_TEXT)
    ),
}

# A folder that names no class has that of its `model_type`.
CLASS_OF_FAMILY = {
    "bert": "BertTokenizer",
    "camembert": "CamembertTokenizer",
    "deberta-v2": "DebertaV2Tokenizer",
    "distilbert": "BertTokenizer",
    "electra": "BertTokenizer",
    "modernbert": "TokenizersBackend",
    "mpnet": "MPNetTokenizer",
    "qwen3": "Qwen2Tokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
