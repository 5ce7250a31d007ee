"""A burst on some connections leaves each turn of the event loop short, and others their share."""

import asyncio
from collections import Counter
from contextlib import ExitStack
from functools import partial

from packwell.server.transport.turns import FrameTurns, RequestTurns
from tests.server.grpc import raw
from tests.server.grpc.raw import INFERENCE, RawClient
from tests.server.grpc.support import message
from tests.server.samples import INPUT, create_upsampler
from tests.support.server import Server


async def count_by_turn(done, total):
    """Return how many things were added to `done` in each turn."""
    counts = []
    while sum(counts) < total:
        await asyncio.sleep(0)
        counts.append(len(done) - sum(counts))
    return counts


def test_few_requests_start_in_a_turn_and_connections_alternate():
    async def start(turns, connection):
        await turns.take(connection)
        started.append(connection)

    async def burst():
        turns = RequestTurns()
        tasks = [asyncio.create_task(start(turns, each)) for each in [*"a" * 500, *"b" * 500, "c"]]
        await asyncio.sleep(0)
        tasks[400].cancel()
        return await count_by_turn(started, 1000)

    started = []
    assert max(asyncio.run(burst())) <= 64
    assert started.index("c") < 64


def test_connections_share_the_frames_of_a_turn():
    def read(turns, connection):
        while unread[connection] and turns.left > 0:
            turns.left -= 1
            unread[connection] -= 1
            frames.append(connection)
        if unread[connection]:
            turns.wait(partial(read, turns, connection))

    async def burst():
        turns, total = FrameTurns(), unread.total()
        asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
        for connection in unread:
            read(turns, connection)
        return await count_by_turn(frames, total)

    unread, frames, errors = Counter({**dict.fromkeys(range(30), 1000), "probe": 5}), [], []
    assert max(asyncio.run(burst())) <= 3 * 512
    assert frames.index("probe") < 3 * 512
    assert not errors


def test_a_probe_overtakes_a_burst_of_calls(tmp_path):
    """The log gives the order in which the server answered."""
    data = raw.prefixed(message("up", "input", INPUT).SerializeToString())
    block = raw.header_block(f"{INFERENCE}/ModelInfer")
    burst = b"".join(
        bytes(raw.Frame(raw.HEADERS, raw.END_HEADERS, stream, block))
        + bytes(raw.Frame(raw.DATA, raw.END_STREAM, stream, data))
        for stream in range(1, 400, 2)
    )
    with Server(tmp_path, "--grpc-port", 0) as server, ExitStack() as stack:
        create_upsampler(server.client, "up")
        for _ in range(20):
            server.client.run("up", INPUT)
        clients = [stack.enter_context(RawClient(server)) for _ in range(20)]
        for client in clients:
            client.send(burst)
        clients[0].next(raw.HEADERS)
        server.http.get("/nowhere")  # Unlike a probe, it is logged.
        for client in clients:
            for _ in range(200):
                client.trailers()
        assert server.log.partition("/nowhere")[0].count("ModelInfer") < 600
