"""The settings of a sentence-transformers folder that apply before and after its graph."""

from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.huggingface.folder import Folder
from packwell.tasks.settings import parse_settings

_MODEL_FILE = "config_sentence_transformers.json"
# Early releases named this file after the model's family.
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
_TRANSFORMER_FILES = [f"sentence_{family}_config.json" for family in _FAMILIES]


class _TransformerConfig(BaseModel):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    # Each of these would change the tokens.
    modality_config: dict[Literal["text"], Any] = {}  # "message" applies a chat template.
    processing_kwargs: dict[str, Any] = Field(default={}, max_length=0)
    processor_kwargs: dict[str, Any] = Field(default={}, max_length=0)
    tokenizer_args: dict[str, Any] = Field(default={}, max_length=0)
    tokenizer_name_or_path: Literal[None] = None
    query_length: Literal[None] = None
    document_length: Literal[None] = None
    query_expansion: Literal[None] = None


class _ModelConfig(BaseModel):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


class SentenceConfig(_TransformerConfig, _ModelConfig):
    """Holds the settings of both files."""


def read_sentence_config(folder: Folder) -> SentenceConfig:
    """Read the settings. As in sentence-transformers, they count only beside a modules.json."""
    transformer, model = _TransformerConfig(), _ModelConfig()
    if folder.has("modules.json"):
        name = next(filter(folder.has, _TRANSFORMER_FILES), _TRANSFORMER_FILES[0])
        transformer = parse_settings(_TransformerConfig, folder.settings(name), name)
        model = parse_settings(_ModelConfig, folder.settings(_MODEL_FILE), _MODEL_FILE)
    model.prompts = {"query": "", "document": ""} | model.prompts  # Every model has these two.
    if model.default_prompt_name not in (None, *model.prompts):
        raise InvalidParameter(f"{_MODEL_FILE} has a default_prompt_name that its prompts lack")
    return SentenceConfig(**dict(transformer), **dict(model))


def check_plain_embedding(folder: Folder) -> None:
    """Refuse a bare chat model, whose texts sentence-transformers would put in its template."""
    template = folder.settings("tokenizer_config.json").get("chat_template")
    if (template or folder.has("chat_template.jinja")) and not folder.has("modules.json"):
        raise UnsupportedParameter(
            "the tokenizer has a chat_template, which is not applied: remove it to embed plain "
            "texts, or use an embedding model that has a modules.json"
        )
