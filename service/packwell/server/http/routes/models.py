"""/api/v1/models"""

import asyncio
from itertools import groupby
from typing import IO

from typing_extensions import TypedDict

from packwell.errors import NotFound
from packwell.server.access import Role
from packwell.server.http import response_schemas as views
from packwell.server.http.body import byte_count, check_size, refuse_form
from packwell.server.http.request import Call
from packwell.server.http.response import Answer
from packwell.server.http.routing import Routes
from packwell.store import Registration, check_name
from packwell.wire.compression import Inflater

routes = Routes("Models", example_name="net")

ONE = "/api/v1/models/{name}"
# An upload is handed to a thread for writing in batches of this size.
_BATCH_BYTES = 1 << 22


class Models(TypedDict):
    models: list[views.Model]


@routes.add(
    f"PUT {ONE}",
    Role.CHANGE,
    upload=True,
    answer=views.Model,
    statuses=(201, 200),
    query={
        "cache": "The weights cache; by default, `default`.",
        "version": "The version to create or replace; by default, the highest, or 1.",
    },
)
async def put_model(call: Call) -> Answer:
    """Upload an ONNX file. Requests go on being answered while it replaces a version."""
    service, store = call.service, call.service.store
    name, cache, version = call.name, call.query.get("cache", "default"), call.version
    # Whatever can be refused is refused before gigabytes are sent.
    check_name(name)
    refuse_form(call.headers)
    declared = byte_count(call.headers, "content-length") or 0
    check_size(declared, service.settings, "max_model_bytes", "the model")
    queue = service.queues[Role.CHANGE]
    await queue.run(lambda: store.caches.stats(cache), None)

    def register() -> Answer:
        with file:  # Closed here: freeing gigabytes of disk would stall the event loop.
            result = store.put_model(name, file, cache=cache, version=version)
        service.count_work()
        view = views.model(result.registration, store.registrations("model", name))
        return Answer.of(view, 201 if result.created else 200)

    with store.upload() as file:
        await _receive_into(file, call)
        return await queue.run(register, call.left)


@routes.add("GET /api/v1/models", Role.READ)
def list_models(call: Call) -> Models:
    """The highest version of each model, by name."""
    by_name = groupby(call.service.store.registrations("model"), lambda record: record.name)
    histories = (list(versions) for _, versions in by_name)
    return {"models": [views.model(versions[-1], versions) for versions in histories]}


@routes.add(f"GET {ONE}", Role.READ, query={"version": "By default, the highest."})
def describe_model(call: Call) -> views.Model:
    """A model, as it was registered."""
    versions = call.service.store.registrations("model", call.name)
    return views.model(choose(versions, call.version), versions)


@routes.add(f"DELETE {ONE}", Role.CHANGE, statuses=(204,), query={"version": "By default, all."})
def delete_model(call: Call) -> Answer:
    """Delete one version, or all. Runs in progress finish first."""
    store, version = call.service.store, call.version
    gone = [version] if version else [r.version for r in store.registrations("model", call.name)]
    store.delete(call.name, kind="model", version=version)
    call.service.metrics.forget([(call.name, number) for number in gone])
    return Answer(status=204)


def choose(versions: list[Registration], version: int | None) -> Registration:
    for record in reversed(versions):
        if version in (None, record.version):
            return record
    numbers = ", ".join(str(record.version) for record in versions)
    raise NotFound(f"{versions[0].name!r} has no version {version}; it has {numbers}")


async def _receive_into(file: IO[bytes], call: Call) -> None:
    settings = call.service.settings
    inflater = Inflater(call.headers.get("content-encoding", ""))
    batch: list[bytes] = []
    received = written_up_to = 0

    def write_batch() -> None:
        for chunk in batch:
            for piece in inflater.feed(chunk):
                check_size(file.tell() + len(piece), settings, "max_model_bytes", "the model")
                file.write(piece)
        batch.clear()

    async for chunk in call.chunks():
        batch.append(chunk)
        received += len(chunk)
        check_size(received, settings, "max_model_bytes", "the model")
        if received - written_up_to >= _BATCH_BYTES:
            await asyncio.to_thread(write_batch)
            written_up_to = received
    await asyncio.to_thread(write_batch)
    inflater.finish()
