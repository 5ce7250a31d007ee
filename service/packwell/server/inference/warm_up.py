"""Runs the warm-up samples of a model's configuration, so that its first requests find plans."""

import logging
import math
import time
from typing import Any

import numpy as np

from packwell.errors import Error, InvalidParameter
from packwell.server.inference.execution import Executor
from packwell.server.inference.requests import InferenceRequest
from packwell.server.logs import event
from packwell.store import Registration, Store, WarmUp, WarmUpInput
from packwell.wire.datatypes import holds_floats

_MOST_SECONDS = 30  # for one version. No run starts after that, since a warm-up only tunes speed.


class WarmUpRunner:
    """Warms models up on the calling thread. A sample's inputs may take up to `max_bytes`."""

    def __init__(self, store: Store, executor: Executor, max_bytes: int) -> None:
        self._store = store
        self._executor = executor
        self._max_bytes = max_bytes

    def run(self, registration: Registration) -> None:
        """Run each sample of a ready version, and log the outcome. A failure is only logged."""
        if not (registration.ready and registration.config):
            return
        name, version = registration.name, registration.version
        deadline = time.monotonic() + _MOST_SECONDS
        for sample in registration.config.warm_ups:
            fields: dict[str, Any] = {"name": name, "version": version, "sample": sample.name[:128]}
            try:
                with self._store.running(name, version) as servable:
                    request = InferenceRequest(self._inputs(registration, sample))
                    for _ in range(sample.count):
                        if time.monotonic() > deadline:
                            event(logging.WARNING, "warm-up cut short", **fields)
                            return
                        self._executor.run(servable, request, self._executor.limits)
            except Exception as error:  # Whatever it is, it must not stop the other models.
                is_unforeseen = not isinstance(error, Error)
                event(
                    logging.ERROR,
                    "warm-up failed",
                    exc_info=is_unforeseen,
                    error=str(error),
                    **fields,
                )
                return
            event(logging.INFO, "warmed up", **fields)

    def _inputs(self, registration: Registration, sample: WarmUp) -> dict[str, np.ndarray]:
        """Build a sample's input arrays, or raise if they would be too large."""
        dtypes = {spec.name: spec.dtype for spec in (*registration.inputs, *registration.defaults)}
        batched = {
            name for name, tensor in registration.signature.inputs.items() if tensor.has_batch
        }
        shapes = {}
        for tensor in sample.inputs:
            batch = (sample.batch_size,) if tensor.name in batched else ()
            shapes[tensor.name] = (*batch, *tensor.dims)
        nbytes = sum(math.prod(shape) * dtypes[name].itemsize for name, shape in shapes.items())
        if nbytes > self._max_bytes:
            raise InvalidParameter(f"its inputs pass {self._max_bytes} bytes (--max-request-bytes)")
        return {
            tensor.name: _filled(registration, tensor, shapes[tensor.name], dtypes[tensor.name])
            for tensor in sample.inputs
        }


def _filled(
    registration: Registration, tensor: WarmUpInput, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    """Return an array of a file's contents, of random numbers or of zeros, as configured."""
    if tensor.file and registration.config:
        content = bytes.fromhex(registration.config.warm_up_files[tensor.file])
        return np.resize(np.frombuffer(content, dtype, math.prod(tensor.dims)), shape)
    if tensor.random and holds_floats(dtype):  # A random index would be out of range.
        return np.random.default_rng(0).random(shape, np.float32).astype(dtype, copy=False)
    return np.zeros(shape, dtype)
