"""Runs the warm-up samples of a model's configuration, so that its first requests find plans."""

import logging
import math
import time

import numpy as np

from packwell.errors import Error, InvalidParameter
from packwell.server.inference.execution import Executor, InferenceRequest
from packwell.server.logs import event
from packwell.store import Registration, Store, WarmUp, WarmUpInput

MOST_SECONDS = 30
"""For one version. No run starts after that: a warm-up only tunes speed."""


def warm_up(store: Store, executor: Executor, record: Registration, max_bytes: int) -> None:
    """Run each sample and log the outcome. A sample that fails leaves the model in service."""
    deadline = time.monotonic() + MOST_SECONDS
    for sample in record.config.warm_ups if record.config else ():
        fields = {"name": record.name, "version": record.version, "sample": sample.name[:128]}
        try:
            with store.running(record.name, record.version) as served:
                request = InferenceRequest(_inputs(record, sample, max_bytes))
                for _ in range(sample.count):
                    if time.monotonic() > deadline:
                        event(logging.WARNING, "warm-up cut short", False, **fields)
                        return
                    executor.run(served, request)
        except Exception as error:  # Whatever it is, it must not stop the other models.
            is_unforeseen = not isinstance(error, Error)
            event(logging.ERROR, "warm-up failed", is_unforeseen, error=str(error), **fields)
            return
        event(logging.INFO, "warmed up", False, **fields)


def _inputs(record: Registration, sample: WarmUp, max_bytes: int) -> dict[str, np.ndarray]:
    dtypes = {spec.name: spec.dtype for spec in (*record.inputs, *record.defaults)}
    batched = {name for name, tensor in record.signature.inputs.items() if tensor.has_batch}
    shapes = {
        tensor.name: (sample.batch_size, *tensor.dims) if tensor.name in batched else tensor.dims
        for tensor in sample.inputs
    }
    if sum(math.prod(shape) * dtypes[name].itemsize for name, shape in shapes.items()) > max_bytes:
        raise InvalidParameter(f"its inputs pass {max_bytes} bytes (--max-request-bytes)")
    return {
        tensor.name: _filled(record, tensor, shapes[tensor.name], dtypes[tensor.name])
        for tensor in sample.inputs
    }


def _filled(
    record: Registration, tensor: WarmUpInput, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    if tensor.file and record.config:
        content = bytes.fromhex(record.config.warm_up_files[tensor.file])
        return np.resize(np.frombuffer(content, dtype, math.prod(tensor.dims)), shape)
    if tensor.random and dtype.kind == "f":  # A random index would be out of range.
        return np.random.default_rng(0).random(shape, np.float32).astype(dtype, copy=False)
    return np.zeros(shape, dtype)
