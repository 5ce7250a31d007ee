"""The files that a trainer saves beside an adapter, which take the place of its base's."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.reader_files import READER_FILES, TOKENIZER, VOCABULARY

LABELS = "config.json"
"""PEFT saves no labels. Of this file, only the `head_settings` are used."""

_SENTENCES = (
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
NAMES = (LABELS, *READER_FILES, *_SENTENCES)

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]

GIVEN = "packwell_given"
"""This setting in `LABELS` tells a user's options from what a trainer saved."""


def read_beside(
    folder: Path, labels: Sequence[str] | None = None, problem_type: str | None = None
) -> dict[str, bytes]:
    """Return those of the files that a folder has. The other arguments go into `LABELS`."""
    files = {name: (folder / name).read_bytes() for name in NAMES if (folder / name).is_file()}
    return with_head(files, labels, problem_type)


def with_head(
    files: dict[str, bytes], labels: Sequence[str] | None, problem_type: str | None
) -> dict[str, bytes]:
    """Return the files beside an adapter, with any labels and problem type in `LABELS`."""
    if labels is None and problem_type is None:
        return files
    names = None if labels is None else dict(enumerate(map(str, labels)))
    if isinstance(labels, str) or (names is not None and not _are_distinct(list(names.values()))):
        raise InvalidParameter(f"labels is {labels!r:.80}, and must be a list of distinct names")
    given = head_settings({"id2label": names, "problem_type": problem_type})
    return files | {LABELS: json.dumps(_settings(files) | given | {GIVEN: True}).encode()}


def names_head(beside: Mapping[str, bytes]) -> bool:
    """Return whether `with_head` was given labels or a problem type."""
    return GIVEN.encode() in beside.get(LABELS, b"")


def has_dense_module(beside: Mapping[str, bytes]) -> bool:
    return b"Dense" in beside.get("modules.json", b"")


def head_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Pick those settings of a `LABELS` file that describe an adapter's head."""
    return {name: settings[name] for name in ("id2label", "problem_type") if settings.get(name)}


def inherited(base_files: Iterable[str], beside: Mapping[str, bytes]) -> list[str]:
    """Name the base's side files that an adapter keeps. It has its own of the other names."""
    if has_dense_module(beside):
        raise UnsupportedParameter(
            "the modules.json beside the adapter has a Dense module, whose weights an adapter "
            "cannot bring: merge the adapter into its base, and save the result"
        )
    replaced = beside.keys() - {LABELS}
    if not replaced.isdisjoint(VOCABULARY):  # A tokenizer's files only go together.
        replaced.update(TOKENIZER)
    return [name for name in base_files if name not in replaced]


def _settings(beside: Mapping[str, bytes]) -> dict[str, Any]:
    try:
        return dict(json.loads(beside.get(LABELS, b"{}")))
    except (RecursionError, TypeError, ValueError) as error:
        raise InvalidParameter(f"the {LABELS} beside the adapter is no JSON object") from error


def _are_distinct(names: Sequence[str]) -> bool:
    return 0 < len(names) == len(set(names) - {""})
