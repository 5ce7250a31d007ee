"""Joins a model to the tokenizer or the image processor of its folder."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from packwell.cache import EntrySource
from packwell.errors import InvalidParameter, TooLarge, UnsupportedParameter
from packwell.formats.huggingface.folder import Folder
from packwell.formats.huggingface.sentence_modules import read_modules
from packwell.formats.huggingface.task import Task
from packwell.formats.reader_files import READER_FILES
from packwell.models import Model
from packwell.models.checkpoint import Checkpoint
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
    ) -> dict[str, np.ndarray]:
        run_graph = partial(super().run, outputs=outputs, budget=budget)
        return self._padded.run(inputs, run_graph) if self._padded else run_graph(inputs)

    def run_task(self, inputs: Mapping[str, np.ndarray], budget: Budget | None) -> np.ndarray:
        """Compute the one output that `Task` describes, from the inputs that it describes."""
        run_graph = partial(super().run, budget=budget)
        if self._export:
            return self._export.run(inputs, run_graph)
        (output,) = run_graph(inputs).values()
        return output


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
