"""Serves embeddings in batches: python -m benchmarks.peers.batching_peer SOCKET RUNTIME MODEL TOK N

/RUNS/LIMIT/v1/embeddings takes one text. Whatever waits, up to LIMIT texts, is tokenized with the
tokenizer.json TOK and run as one padded batch, off the event loop. RUNS batches run at once, and
divide the N threads among them. Nothing waits for a batch to fill.
"""

import asyncio
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import orjson
import uvicorn
from fastapi import FastAPI, Request, Response
from tokenizers import Tokenizer

from benchmarks.peers.ctranslate2_peer import ctranslate2_runs

Run = Callable[[dict[str, np.ndarray]], np.ndarray]

app = FastAPI()


def onnxruntime_runs(path: str, runs: int, threads: int) -> list[Run]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads // runs
    session = onnxruntime.InferenceSession(path, options)
    return [lambda feeds: session.run(None, feeds)[0]] * runs


def openvino_runs(path: str, runs: int, threads: int) -> list[Run]:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    model = openvino.Core().compile_model(path, "CPU", settings | {"NUM_STREAMS": runs})
    requests = [model.create_infer_request() for _ in range(runs)]
    return [lambda feeds, own=own: own.infer(feeds, share_inputs=True)[0] for own in requests]


RUNTIMES = {
    "ONNX Runtime": onnxruntime_runs,
    "OpenVINO": openvino_runs,
    "CTranslate2": ctranslate2_runs,
}


class Batcher:
    """Has a thread for each of `runs`, which takes what waits whenever it is free."""

    def __init__(self, runs: list[Run], tokenizer: Tokenizer, limit: int) -> None:
        self._tokenizer, self._limit = tokenizer, limit
        self._waiting: asyncio.Queue[tuple[str, asyncio.Future]] = asyncio.Queue()
        self._tasks = [asyncio.create_task(self._serve(run)) for run in runs]

    def embed(self, text: str) -> asyncio.Future:
        answer = asyncio.get_running_loop().create_future()
        self._waiting.put_nowait((text, answer))
        return answer

    async def _serve(self, run: Run) -> None:
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        while True:
            batch = [await self._waiting.get()]
            while len(batch) < self._limit and not self._waiting.empty():
                batch.append(self._waiting.get_nowait())
            texts, answers = zip(*batch, strict=True)
            try:
                rows = await loop.run_in_executor(thread, self._compute, run, texts)
            except Exception as error:
                for answer in answers:
                    answer.set_exception(error)
            else:
                for answer, row in zip(answers, rows, strict=True):
                    answer.set_result(row)

    def _compute(self, run: Run, texts: tuple[str, ...]) -> np.ndarray:
        encodings = self._tokenizer.encode_batch_fast(texts)
        ids = np.array([each.ids for each in encodings])
        mask = np.array([each.attention_mask for each in encodings])
        return run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})


def add_model(runtime: str, path: str, tokenizer_path: str, threads: int) -> None:
    tokenizer = Tokenizer.from_file(tokenizer_path)
    tokenizer.enable_padding()
    tokenizer.enable_truncation(512)
    load = cache(RUNTIMES[runtime])

    @cache
    def batcher(runs: str, limit: str) -> Batcher:
        return Batcher(load(path, int(runs), threads), tokenizer, int(limit))

    @app.post("/{runs}/{limit}/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        text = orjson.loads(await request.body())["input"]
        row = await batcher(**request.path_params).embed(text)
        answer = {"data": [{"object": "embedding", "index": 0, "embedding": row}]}
        return Response(orjson.dumps(answer, option=orjson.OPT_SERIALIZE_NUMPY))


if __name__ == "__main__":
    add_model(*sys.argv[2:5], int(sys.argv[5]))
    config = uvicorn.Config(app, loop="uvloop", http="httptools", log_level="warning")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
