"""A model's tensors as clients see them, after its configuration's batch, reshape and labels."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from packwell.errors import InvalidParameter
from packwell.operators import TensorSpec
from packwell.store import Registration
from packwell.store.model_config import Side, WarmUp


def outer_specs(record: Registration, side: Side) -> Sequence[TensorSpec]:
    """Those that the configuration lists come first."""
    specs = record.inputs if side == "input" else record.outputs
    if not (listed := record.config.get(side)):
        return specs
    others = {spec.name: spec for spec in specs}
    first = [others.pop(name)._replace(shape=tuple(t["shape"])) for name, t in listed.items()]
    return [*first, *others.values()]


def is_batched(record: Registration) -> bool:
    if "max_batch_size" in record.config:
        return record.config["max_batch_size"] > 0
    return record.has_batch_axis


def labels_of(record: Registration, output: str) -> Sequence[str]:
    listed = record.config.get("output", {})
    return listed[output].get("labels", ()) if output in listed else ()


def reshaped(
    record: Registration, side: Side, arrays: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Free axes keep their order. An array that is in another shape is left to the model."""
    for name, tensor in record.config.get(side, {}).items():
        if "reshape" in tensor and (array := arrays.get(name)) is not None:
            shapes = tensor["shape"], tensor["reshape"]
            before, after = shapes if side == "input" else shapes[::-1]
            pairs = list(zip(before, array.shape, strict=False))
            if len(before) == array.ndim and all(wanted in (-1, n) for wanted, n in pairs):
                free = (size for wanted, size in pairs if wanted == -1)
                arrays[name] = array.reshape([next(free) if n == -1 else n for n in after])
    return arrays


def warm_up_inputs(
    record: Registration, sample: WarmUp, max_bytes: int
) -> Mapping[str, np.ndarray]:
    dtypes = {spec.name: spec.dtype for spec in record.inputs}
    sizes = (math.prod(t["shape"]) * dtypes[name].itemsize for name, t in sample["inputs"].items())
    if sum(sizes) > max_bytes:
        raise InvalidParameter(f"its inputs pass {max_bytes} bytes (--max-request-bytes)")

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        for name, tensor in sample["inputs"].items():
            shape, data, dtype = tensor["shape"], tensor["data"], dtypes[name]
            if data not in ("zero", "random"):
                yield name, np.resize(np.frombuffer(bytes.fromhex(data), dtype), shape)
            elif data == "random" and dtype.kind == "f":  # A random index would be out of range.
                yield name, np.random.default_rng(0).random(shape, np.float32).astype(dtype)
            else:
                yield name, np.zeros(shape, dtype)

    return dict(arrays())
