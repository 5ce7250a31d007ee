"""The settings of tokenizer_config.json that bear on a text's token ids."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from packwell.formats.huggingface.folder import Folder
from packwell.tasks.settings import parse_settings


class Token(BaseModel):
    """Describes a token that is matched whole, before a text is split."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = True


def _as_token(value: object) -> object:
    return {"content": value} if isinstance(value, str) else value


def _as_list(value: object) -> object:
    return list(value.values()) if isinstance(value, dict) else value


_Token = Annotated[Token, BeforeValidator(_as_token)]
_Tokens = Annotated[list[_Token], BeforeValidator(_as_list)]


class TokenizerConfig(BaseModel):
    """Holds the settings that decide a text's tokens. Those that are None follow from the class."""

    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    add_prefix_space: bool | None = None
    trim_offsets: bool = True
    split_by_punct: bool = False
    split_special_tokens: bool = False
    fix_mistral_regex: Literal[False] = False
    bos_token: _Token | None = None
    eos_token: _Token | None = None
    unk_token: _Token | None = None
    sep_token: _Token | None = None
    pad_token: _Token | None = None
    cls_token: _Token | None = None
    mask_token: _Token | None = None
    additional_special_tokens: _Tokens = []
    extra_special_tokens: _Tokens = []
    added_tokens_decoder: dict[int, Token] = {}

    def special_tokens(self) -> list[Token]:
        named = [getattr(self, name) for name in type(self).model_fields if name.endswith("_token")]
        extra = self.extra_special_tokens or self.additional_special_tokens
        return [token for token in named if token] + extra


class CallConfig(BaseModel):
    """Holds the settings that apply to each call, in which models that share a tokenizer differ."""

    tokenizer_class: str | None = None
    auto_map: Any = None
    model_max_length: float | None = Field(None, ge=1)  # 1e30 stands for no limit.
    max_len: float | None = Field(None, ge=1)
    truncation_side: Literal["left", "right"] | None = None
    model_input_names: list[str] | None = None


def read_call_config(folder: Folder) -> CallConfig:
    name = "tokenizer_config.json"
    return parse_settings(CallConfig, folder.settings(name), name)


def read_tokenizer_config(folder: Folder, defaults: dict[str, Any]) -> TokenizerConfig:
    """Read tokenizer_config.json, and the two files that held its tokens in older folders."""
    name = "tokenizer_config.json"
    settings = folder.settings(name)
    if "added_tokens_decoder" in settings:
        return parse_settings(TokenizerConfig, defaults | settings, name)
    if special := folder.settings("special_tokens_map.json"):
        name += " or special_tokens_map.json"
    config = parse_settings(TokenizerConfig, defaults | settings | special, name)
    if not folder.has("tokenizer.json"):
        contents = {token.content for token in config.special_tokens()}
        added = {"tokens": folder.settings("added_tokens.json")}
        config.added_tokens_decoder = {
            index: Token(content=content, special=content in contents)
            for content, index in parse_settings(_Added, added, "added_tokens.json").tokens.items()
        }
    return config


class _Added(BaseModel):
    tokens: dict[str, int]
