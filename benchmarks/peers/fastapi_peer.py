"""Serves ONNX Runtime with FastAPI: python -m benchmarks.peers.fastapi_peer SOCKET [MODEL N]

/echo gives back its body. /infer runs MODEL on its inputs' raw bytes, in ONNX Runtime with N
threads, from FastAPI's thread pool. /infer-on-loop does so from the event loop, which saves a
thread switch.
"""

import socket
import sys

import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

app = FastAPI()


@app.post("/echo")
async def echo(request: Request) -> Response:
    return Response(await request.body())


def add_model(path: str, threads: int) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    is_text = "input_ids" in names
    dtype, shape = (np.int64, (len(names), 1, -1)) if is_text else (np.float32, (1, 1, 3, 224, 224))

    def run(body: bytes) -> Response:
        feeds = dict(zip(names, np.frombuffer(body, dtype).reshape(shape), strict=True))
        return Response(session.run(None, feeds)[0].tobytes())

    @app.post("/infer")
    async def infer(request: Request) -> Response:
        return await run_in_threadpool(run, await request.body())

    @app.post("/infer-on-loop")
    async def infer_on_loop(request: Request) -> Response:
        return run(await request.body())


if __name__ == "__main__":
    if len(sys.argv) > 2:
        add_model(sys.argv[2], int(sys.argv[3]))
    config = uvicorn.Config(app, loop="uvloop", http="httptools", log_level="warning")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
