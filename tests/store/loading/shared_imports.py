"""Changes one tensor of a file, and compares a store's shared import with a fresh one."""

from collections import Counter
from unittest.mock import patch

import numpy as np
import onnx
from onnx import numpy_helper

import packwell as pw
from packwell.formats.onnx.reader import import_onnx
from packwell.store import Store
from packwell.store.loading.model_loader import ModelLoader


class NeedsImportError(Exception):
    """The store would import the file itself, which leaves nothing to compare."""


def changed_values(values, rng):
    if values.dtype.kind != "f":
        flipped = values.copy()
        flipped.flat[rng.integers(values.size)] ^= True
        return flipped
    one_odd = values.copy()
    with np.errstate(all="ignore"):
        one_odd.flat[rng.integers(values.size)] = rng.choice([np.nan, np.inf, -3e38, 1e13, -0.0])
        noise = rng.standard_normal(values.shape)
        choices = [noise, noise, values + noise / 8, values * 1000, values * 1e-20, values * -0.0]
        choices += [np.ones_like(values), one_odd]
        return np.asarray(choices[rng.integers(len(choices))], values.dtype)


def with_raw_data(content):
    """Quantizers write lists of numbers, and only raw tensors can be replaced."""
    model = onnx.load_from_string(content)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    return model


def outcome(load, feeds):
    """Return a model's cache keys and the bytes of its outputs, or the error that it gives."""
    try:
        model = load()
        outputs = {name: (y.shape, y.tobytes()) for name, y in model.run(feeds).items()}
    except (pw.InvalidParameter, pw.UnsupportedParameter) as error:
        return str(error)
    return [entry.key for entry in (*model.entries, *model.tables)], outputs


def check_changed_tensors(content, feeds, path, seed, count, adapter=None):
    """Change `count` tensors, one at a time. Return how many were "shared" and "imported"."""
    rng, model, counts = np.random.default_rng(seed), with_raw_data(content), Counter()
    tensors = [each for each in model.graph.initializer if each.raw_data]
    # Sizes and axes always shape the graph, so they need fewer tries.
    chances = np.array([1 if each.data_type == onnx.TensorProto.INT64 else 10 for each in tensors])
    with Store(path) as store:

        def served(name):
            return store.get(name).runner

        def adapted():
            store.put_adapter("tenant", adapter, base="variant")
            return served("tenant")

        store.put_model("base", model.SerializeToString())
        for _ in range(count if tensors else 0):
            tensor = tensors[rng.choice(len(tensors), p=chances / chances.sum())]
            original = tensor.raw_data
            tensor.raw_data = changed_values(numpy_helper.to_array(tensor), rng).tobytes()
            variant, tensor.raw_data = model.SerializeToString(), original
            try:
                with patch.object(ModelLoader, "imported", side_effect=NeedsImportError):
                    store.put_model("variant", variant)
            except NeedsImportError:
                counts["imported"] += 1
                continue
            counts["shared"] += 1
            fresh = import_onnx(variant)
            expected = outcome(lambda: pw.Model(fresh), feeds)  # noqa: B023
            assert outcome(lambda: served("variant"), feeds) == expected, tensor.name
            if adapter:
                expected = outcome(lambda: pw.Model(fresh, adapter=adapter), feeds)  # noqa: B023
                assert outcome(adapted, feeds) == expected, tensor.name
                if not isinstance(expected, str):
                    store.delete("tenant")
            store.delete("variant")
    return counts
