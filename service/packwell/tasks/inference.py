"""Prepares one call for one model or for several, and reads their outputs once those have run."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from packwell.errors import InvalidParameter, InvalidState, TooLarge
from packwell.formats.huggingface.items import Item
from packwell.formats.huggingface.task import Task
from packwell.tasks.calls import Call
from packwell.tasks.folder_model import FolderModel
from packwell.tasks.inputs import as_text
from packwell.tasks.limits import Limits
from packwell.tasks.pictures.decoding import Picture
from packwell.tasks.pictures.processor import ImageProcessor
from packwell.tasks.text.tokenizer import TextTokenizer, Tokens
from packwell.tasks.workload import Feed, Workload

_NO_TOKENS = Tokens(np.empty(0, np.int64), np.empty(0, np.int64), False, 0, ())


class _Texts(NamedTuple):
    """A call's inputs as one tokenizer and one kind of graph take them."""

    tokens: list[Tokens]
    items: list[Item]


class Inference:
    """Checks and tokenizes a call's inputs, once for all models that read them alike.

    `add` the models, run their `workload`, and then ask for each one's `result`. Unless
    `may_name_files`, a picture that is given as a string must be a data URL.
    """

    def __init__(self, call: Call, limits: Limits, *, may_name_files: bool = False) -> None:
        self._call, self._limits, self._may_name_files = call, limits, may_name_files
        self._inputs: Sequence[object] | None = None
        self._texts: dict[Hashable, _Texts] = {}
        self._pictures: list[Picture] = []
        self._tokens, self._counted = 0, set[Hashable]()
        self._models: list[tuple[FolderModel, Hashable]] = []
        self._places: dict[int, tuple[Feed, int]] = {}

    def add(self, model: FolderModel) -> None:
        """Have one more model take the call, or raise if it cannot."""
        task, reader = model.task_and_reader()
        self._call.check(task)
        if self._inputs is None:
            self._inputs = self._call.listed_inputs(self._limits)
        if isinstance(reader, TextTokenizer):
            reading = self._tokenize(task, reader, self._inputs)
            # Heads on one trunk cost little more than one, unless they answer for each token.
            trunk = model.stages.trunk if model.stages and not task.is_tagger else object()
            if (reading, trunk) not in self._counted:
                self._counted.add((reading, trunk))
                self._count_tokens(self._texts[reading].items)
            self._models.append((model, reading))
        elif self._call.prompt_name is None:
            self._pictures = self._pictures or self._checked_pictures(self._inputs)
            self._models.append((model, reader.key))
        else:
            raise InvalidParameter("this model takes pictures, and has no prompts")

    def workload(self) -> Workload:
        """Return the work of the models that were added since the last call."""
        groups = defaultdict(list)
        for number in range(len(self._places), len(self._models)):
            model, reading = self._models[number]
            stages = model.stages
            first_block = (stages.trunk_key, stages.term_keys[:2]) if stages else number
            groups[reading, first_block].append(number)
        feeds = []
        for (reading, _), numbers in groups.items():
            models = [self._models[number][0] for number in numbers]
            feeds.append(Feed(models, self._items(models[0], reading), len(self._inputs or ())))
            self._places |= {number: (feeds[-1], place) for place, number in enumerate(numbers)}
        return Workload(feeds, self._limits.max_run_tokens)

    def result(self, number: int) -> Any:
        """Return the answer of the model that was added as this one in turn."""
        (model, reading), (feed, place) = self._models[number], self._places[number]
        rows = feed.outputs(place)
        if not all(np.isfinite(own).all() for own in rows):
            raise InvalidState(
                "the model gives NaN or infinity: check its weights, and its adapter's"
            )
        tokens = self._texts[reading].tokens if reading in self._texts else [_NO_TOKENS] * len(rows)
        return self._call.result(*model.task_and_reader(), rows, tokens)

    def token_count(self, number: int) -> int:
        """Return the tokens that a model reads, as its results give them. A picture has none."""
        texts = self._texts.get(self._models[number][1])
        return sum(len(each.ids) for each in texts.tokens) if texts else 0

    def _tokenize(self, task: Task, tokenizer: TextTokenizer, inputs: Sequence[object]) -> Hashable:
        """Return the key of the inputs' `_Texts` for a model."""
        prompt = "" if task.is_tagger else tokenizer.prompt(self._call.prompt_name)
        key = tokenizer.key, prompt, task.is_tagger, task.text, task.pools_prompt
        if key not in self._texts:
            self._texts[key] = self._read_texts(task, tokenizer, inputs, prompt)
        return key

    def _count_tokens(self, items: Sequence[Item]) -> None:
        self._tokens += sum(item.length for item in items)
        if self._tokens > (limit := self._limits.max_input_tokens):
            counted = f" for {len(self._counted)} trunks" if len(self._counted) > 1 else ""
            raise TooLarge(
                f"the inputs have {self._tokens} tokens{counted}, past the limit of {limit}: "
                "split the call, or raise max_input_tokens"
            )

    def _read_texts(
        self, task: Task, tokenizer: TextTokenizer, inputs: Sequence[object], prompt: str
    ) -> _Texts:
        texts = [as_text(each, f"input {n}", self._limits) for n, each in enumerate(inputs)]
        if task.is_tagger and any(text.second is not None for text in texts):
            raise InvalidParameter("a tagger takes no pair: give it a list of strings")
        tokens = tokenizer.encode(texts, prompt, self._call.truncate, spans=task.is_tagger)
        skipped = 0 if task.pools_prompt else tokenizer.prompt_tokens(prompt)
        return _Texts(tokens, [task.text_item(each.ids, each.types, skipped) for each in tokens])

    def _items(self, model: FolderModel, reading: Hashable) -> Iterator[tuple[int, Item]]:
        if not (texts := self._texts.get(reading)):
            processor = model.task_and_reader()[1]
            assert isinstance(processor, ImageProcessor)
            pixels = (processor.pixel_values(picture.decode()) for picture in self._pictures)
            return enumerate(map(Item.of_picture, pixels))
        items = list(enumerate(texts.items))
        if not model.stages:  # Texts of like length run together, to save an export's padding.
            items.sort(key=lambda pair: -pair[1].length)
        return iter(items)

    def _checked_pictures(self, inputs: Sequence[object]) -> list[Picture]:
        """Check every picture's header. Each is decoded only when its run comes up."""
        pictures = []
        for number, given in enumerate(inputs):
            is_url = isinstance(given, str) and not self._may_name_files
            source = {"image": given} if is_url else given
            pictures.append(Picture(source, f"input {number}", self._limits.max_pixels))
        return pictures
