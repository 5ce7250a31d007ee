"""An initializer that is also an input is a constant, unless a request names it."""

import numpy as np
import pytest

import packwell as pw
from tests.graph.models import Net, assert_agree, noise, reference


def with_defaults(net, *names):
    for name in names:
        tensor = next(each for each in net.initializers if each.name == name)
        net.input(np.zeros(tensor.dims, "f4"), name, list(tensor.dims))
        del net.feeds[name]


def scaler():
    net = Net()
    y = net.Mul(net.input(np.float32([1, 2]), "x"), factor := net.constant([10.0]))
    with_defaults(net, factor)
    return net.file(y), factor, y


def test_a_default_is_unlisted_and_can_be_overridden():
    (file, factor, y), x = scaler(), np.float32([1, 2])
    model = pw.Model(file)
    assert [[spec.name for spec in specs] for specs in (model.inputs, model.defaults)] == [
        ["x"],
        [factor],
    ]
    assert model.run({"x": x, factor: np.float32([3])})[y].tolist() == [3, 6]
    assert model.run({"x": x})[y].tolist() == [10, 20]
    with pytest.raises(pw.InvalidParameter, match="has shape"):
        model.run({"x": x, factor: x})


def test_overriding_a_layer_makes_no_look_up_in_any_state(tmp_path):
    net, cache = Net(), pw.WeightsCache()
    first, second = net.constant(noise(4, 3, 3, 3)), net.constant(noise(5, 4, 1, 1))
    y = net.Conv(net.Conv(net.input(noise(1, 3, 6, 6)), first), second)
    with_defaults(net, first, second)
    (path := tmp_path / "net.onnx").write_bytes(file := net.file(y))
    model = pw.Model(path, cache=cache)
    cache.finalize("hard")
    feeds = net.feeds | {second: noise(5, 4, 1, 1, seed=1)}
    assert_agree(model.run(feeds), reference(file, feeds), 1e-5)
    assert (len(model.entries), cache.stats().misses, cache.stats().hits) == (2, 2, 0)
    path.write_bytes(scaler()[0])
    with pytest.raises(pw.InvalidState, match="has changed"):
        model.run(net.feeds | {first: noise(4, 3, 3, 3)})
