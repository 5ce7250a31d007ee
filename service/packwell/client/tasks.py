"""The client's calls on texts and pictures."""

import io
import reprlib
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from PIL import Image, ImageOps
from pydantic import TypeAdapter

from packwell.client.connection import RAY_ROUTING_HEADER, Connection, Json, json_of, without_none
from packwell.errors import InvalidParameter
from packwell.wire.documents import dumps
from packwell.wire.results import Classification, Embeddings, Rank, Ranking, Tagging, is_single

_LABELS, _TAGGING = TypeAdapter(Classification), TypeAdapter(Tagging)


class TaskCalls(Connection):
    """Offers each call of `pw.Encoder`, for a served model `NAME` or `NAME:VERSION`."""

    def embed(
        self,
        name: str,
        texts: object,
        *,
        prompt_name: str | None = None,
        truncate: bool = True,
        dimensions: int | None = None,
    ) -> Embeddings:
        """Return a vector for each text or picture."""
        data = self._call_task(
            "/v1/embeddings",
            name,
            input=_task_inputs(texts),
            encoding_format="base64",
            prompt_name=prompt_name,
            truncate=truncate,
            dimensions=dimensions,
        )["data"]
        vectors = np.stack([np.frombuffer(b64decode(row["embedding"]), "<f4") for row in data])
        return Embeddings(
            vectors[0] if is_single(texts) else vectors,
            tuple(row["tokens"] for row in data),
            tuple(row["truncated"] for row in data),
        )

    def classify(
        self,
        name: str | Sequence[str],
        texts: object,
        *,
        truncate: bool = True,
        raw_scores: bool = False,
    ) -> Any:
        """Return the labels or the entities of one input, or a list of them for a list.

        A list of names takes one request, and gives a dict from each name to its own answer.
        """
        is_pair = isinstance(texts, tuple) and len(texts) == 2
        inputs = _task_inputs([texts] if is_pair else texts)
        models = name if isinstance(name, str) else _listed_names(name)
        data = self._call_task(
            "/v1/classify", models, input=inputs, truncate=truncate, raw_scores=raw_scores
        )["data"]
        results = defaultdict(list)
        for row in data:
            schema = _TAGGING if "entities" in row else _LABELS
            results[row["model"]].append(schema.validate_python(row))
        is_one = is_pair or is_single(texts)
        answers = {model: own[0] if is_one else own for model, own in results.items()}
        return answers[name] if isinstance(name, str) else answers

    def rerank(
        self,
        name: str,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        raw_scores: bool = False,
        truncate: bool = True,
    ) -> Ranking:
        """Rank documents for a query, best first."""
        answer = self._call_task(
            "/v2/rerank",
            name,
            query=query,
            documents=documents,
            top_n=top_n,
            raw_scores=raw_scores,
            truncate=truncate,
        )
        ranks = (Rank(r["index"], r["relevance_score"], r["truncated"]) for r in answer["results"])
        return Ranking(tuple(ranks), answer["usage"]["total_tokens"])

    def _call_task(self, path: str, model: str | list[str], **fields: object) -> Json:
        body = dumps(without_none(model=model, **fields))
        first = model if isinstance(model, str) else model[0]
        headers = {RAY_ROUTING_HEADER: quote(first.partition(":")[0])}
        return json_of(self._send("POST", path, content=body, headers=headers))


def _listed_names(given: Sequence[str]) -> list[str]:
    """Return each of several models' names once, in their order."""
    names = [] if is_single(given) else list(given)
    if not names or not all(isinstance(name, str) for name in names):
        raise InvalidParameter(
            f"name is {reprlib.repr(given)}, and must be a string or a list of one or more"
        )
    return list(dict.fromkeys(names))


def _task_inputs(inputs: Any) -> list[object]:
    """Return texts and pictures as a request has them. A string is never taken for a path."""

    def sent(item: object) -> object:
        if isinstance(item, PathLike):
            item = Path(item).read_bytes()
        elif isinstance(item, Image.Image):
            file = io.BytesIO()
            ImageOps.exif_transpose(item).convert("RGB").save(file, "PNG", compress_level=1)
            item = file.getvalue()
        if isinstance(item, bytes):
            return {"image": f"data:application/octet-stream;base64,{b64encode(item).decode()}"}
        return item

    return list(map(sent, [inputs] if is_single(inputs) else inputs))
