"""Joins a model to the tokenizer or the image processor of its folder."""

import reprlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from packwell.cache import EntrySource
from packwell.errors import InvalidParameter, TooLarge, UnsupportedParameter
from packwell.formats.huggingface.folder import Folder
from packwell.formats.huggingface.items import Item
from packwell.formats.huggingface.sentence_modules import read_modules
from packwell.formats.huggingface.task import Task
from packwell.formats.reader_files import READER_FILES
from packwell.models import Model
from packwell.models.checkpoint import Checkpoint
from packwell.models.merging import Member, run_merged
from packwell.models.stages import Stages
from packwell.operators import Budget, ThreadPool
from packwell.tasks.onnx_graph import OnnxGraph
from packwell.tasks.pictures.processor import ImageProcessor
from packwell.tasks.text.padded import PaddedTokens
from packwell.tasks.text.sentence_config import check_plain_embedding
from packwell.tasks.text.tokenizer import TextTokenizer
from packwell.wire.results import is_single

Reader = TextTokenizer | ImageProcessor


class FolderModel(Model):
    """A model that takes its folder's texts or pictures, and also the tensors of its export.

    `task` describes a graph that packwell has built. Without it the graph is an export, and if that
    has an adapter, `beside` holds the settings beside it. With `may_lack_reader`, an export or a
    folder without a tokenizer still loads, to run on tensors alone.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        folder: Folder,
        task: Task | None,
        *,
        beside: Mapping[str, Any] | None = None,
        labels: Sequence[str] | None = None,
        may_lack_reader: bool = False,
        cache: EntrySource | None = None,
        pool: ThreadPool | None = None,
    ) -> None:
        self._own_task = task
        self._padded = PaddedTokens(task) if task and task.text else None
        self._export: OnnxGraph | None = None
        self._prepared: tuple[Task, Reader] | str
        """Its task and its reader, or the reason why it has none."""
        self.reader_fault = ""
        """Why it takes only tensors, although its folder has a tokenizer or a processor."""
        has_reader_files = any(map(folder.has, READER_FILES))
        is_optional = may_lack_reader and not (task and has_reader_files)
        try:  # This comes first, so that a refusal leaves nothing in the cache.
            if task is None:
                self._export = OnnxGraph(checkpoint.architecture, folder, beside)
                task = self._export.task
            self._prepared = _with_labels(task, labels), open_reader(folder, task)
        except (InvalidParameter, TooLarge, UnsupportedParameter) as error:
            if not is_optional:
                raise
            self._prepared = str(error)
            if has_reader_files:
                self.reader_fault = str(error)
        super().__init__(checkpoint, cache=cache, pool=pool)
        if self._padded:
            self.inputs, self.outputs = self._padded.inputs, self._padded.outputs
        self.stages: Stages | None = None
        """What it shares with other models, unless it is an export."""
        if self._own_task:
            spans = self._architecture.spans
            self.stages = Stages(spans, self._weights, self._terms, checkpoint.own_layers)

    @property
    def has_reader(self) -> bool:
        return not isinstance(self._prepared, str)

    @property
    def takes_batches(self) -> bool:
        return self._export is None or self._export.takes_batches

    def task_and_reader(self) -> tuple[Task, Reader]:
        """Return what it is for and what makes its inputs, or raise if it takes only tensors."""
        if isinstance(self._prepared, str):
            raise InvalidParameter(f"this model takes only tensors: {self._prepared}")
        return self._prepared

    def run(
        self,
        inputs: Mapping[str, np.ndarray],
        outputs: Sequence[str] | None = None,
        *,
        budget: Budget | None = None,
        is_batch_invariant: bool = False,
    ) -> dict[str, np.ndarray]:
        if not (items := self.items_of(inputs, outputs)):
            return super().run(
                inputs, outputs, budget=budget, is_batch_invariant=is_batch_invariant
            )
        rows = run_items([(self, item) for item in items], budget or Budget(), sys.maxsize)
        return self.outputs_of(inputs, rows)

    def items_of(
        self, inputs: Mapping[str, np.ndarray], outputs: Sequence[str] | None = None
    ) -> list[Item]:
        """Check the tensors of a `run`, and return their texts or pictures. An export has none."""
        if not self.stages:
            return []
        self._output_names(outputs)
        if self._padded:
            return self._padded.items(inputs)
        (pixels,) = self._checked(inputs)
        return list(map(Item.of_picture, pixels))

    def outputs_of(
        self, inputs: Mapping[str, np.ndarray], rows: Sequence[np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Return the outputs of a `run`, given the rows for each of its items."""
        task = self._own_task
        assert task
        length = inputs["input_ids"].shape[1] if task.is_tagger else 0
        return {task.output: task.output_tensor(rows, length)}


def run_items(
    pairs: Sequence[tuple[FolderModel, Item]], budget: Budget, max_tokens: int
) -> list[np.ndarray]:
    """Return each item's rows of its model's output. An export takes only its own items."""
    first = pairs[0][0]
    if first._export:
        items = [item for _, item in pairs]
        return first._export.run(items, partial(Model.run, first, budget=budget))
    members = [Member(model.stages, item) for model, item in pairs if model.stages]
    run_merged(members, first._new_run(budget), max_tokens)
    return [member.rows for member in members if member.rows is not None]


def open_reader(folder: Folder, task: Task) -> Reader:
    """Return the tokenizer or the image processor that makes a task's inputs."""
    if not task.text:
        return ImageProcessor(folder)
    if task.kind == "embedding":
        check_plain_embedding(folder)
    # A classifier's adapter on an embedding model was trained by transformers alone.
    is_plain = task.kind != "embedding" and bool(read_modules(folder))
    return TextTokenizer(folder, task.text.max_tokens, is_plain)


def describe_task(task: Task, reader: Reader) -> dict[str, Any]:
    """Return the `task` of a model's description."""
    return {
        "kind": task.kind,
        "labels": list(task.labels),
        "problem_type": task.problem_type,
        "pooling": list(task.pooling),
        "max_tokens": reader.max_tokens if isinstance(reader, TextTokenizer) else None,
    }


def _with_labels(task: Task, labels: Sequence[str] | None) -> Task:
    if labels is None:
        return task
    names = () if is_single(labels) else tuple(labels)
    if not names or not all(isinstance(name, str) for name in names):
        raise InvalidParameter(f"labels is {reprlib.repr(labels)}, and must be a list of strings")
    if len(names) != len(task.labels):
        raise InvalidParameter(f"labels has {len(names)} names, and the model {len(task.labels)}")
    return replace(task, labels=names)
