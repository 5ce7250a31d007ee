"""Tables are cache entries, and models that differ only in their weights share all else."""

import numpy as np
import pytest

import packwell as pw
from packwell.models.inspection import inspect
from packwell.operators.process import planned_runs
from tests.graph.models import Net, assert_agree, noise, reference
from tests.support.encoder import FEEDS, Encoder, assert_logits

TABLE_BYTES = 500 * 40 * 4
OTHER_WORDS = Encoder(tensors={"words.weight": noise(500, 40)})


def test_a_table_is_one_look_up_and_is_mapped_once(tmp_path):
    cache = pw.WeightsCache(tmp_path)
    first, second = (pw.Model(Encoder(head=n).content, cache=cache) for n in range(2))
    (ours,), (theirs,), stats = first.tables, second.tables, cache.stats()
    assert (ours.hit, theirs.hit, ours.nbytes, len(first.entries)) == (False, True, TABLE_BYTES, 13)
    assert np.shares_memory(ours.data, theirs.data) and not ours.data.flags.writeable
    assert (stats.hits, stats.misses) == (13, 15)
    shared = sum(entry.nbytes for entry in (*second.entries[:-1], theirs))
    assert stats.bytes_saved == stats.bytes_saved_total == shared
    del first, second, ours, theirs
    cache.prune()
    assert cache.stats().entries == 0


@pytest.mark.parametrize(("elements", "tables"), [(16383, 0), (16384, 1)])
def test_a_table_has_64_kib(elements, tables):
    net = Net()
    assert len(pw.Model(net.file(net.Mul(net.input(noise(1)), noise(elements)))).tables) == tables


@pytest.mark.parametrize(("limit", "error"), [("soft", pw.InvalidState), ("cap", pw.StorageFull)])
def test_a_new_table_is_refused_like_a_layer(limit, error):
    cache = pw.WeightsCache()
    kept = pw.Model(Encoder().content, cache=cache)
    cache.finalize("soft") if limit == "soft" else cache.set_max_bytes(cache.stats().bytes)
    with pytest.raises(error):
        pw.Model(OTHER_WORDS.content, cache=cache)
    assert cache.stats().entries == len(kept.entries) + 1
    assert_logits(pw.Model(Encoder().content, cache=cache).run(FEEDS), Encoder().logits)


@pytest.mark.parametrize("form", ["content", "quantized"])
def test_fine_tunes_share_one_plan_and_keep_their_own_results(form, pools):
    changes = [{}, {"layer.0.norm.weight": noise(44)}, {"layer.1.up.bias": noise(70)}]
    files = [getattr(Encoder(head=n, width=44, tensors=own), form) for n, own in enumerate(changes)]
    alone = [pw.Model(file, pool=pools[0]).run(FEEDS)["logits"] for file in files]
    models, planned = [pw.Model(file, pool=pools[0]) for file in files], planned_runs["planned"]
    for model, file, expected in [*zip(models, files, alone, strict=True)] * 2:
        assert_logits(model.run(FEEDS), expected, 0)
        assert_logits(reference(file, FEEDS), expected, 1e-4 if form == "content" else 0.05)
    assert planned_runs["planned"] - planned == 1


def test_small_constants_are_held_once():
    first, second = (pw.Model(each.content)._weights.arrays for each in (Encoder(), OTHER_WORDS))
    gains = [(a, b) for a, b in zip(first, second, strict=True) if a.nbytes == 4 * 40]
    assert len(gains) == 4 and all(a is b for a, b in gains)


def uses(net, weights, x):
    """A model's own constant, wherever a run may read it."""
    flag, turns = net.Greater(net.ReduceMax(x, keepdims=0), 0.0), net.Shape(x)
    branches = {
        name: net.body([], lambda: [net.Mul(x, weights)]) for name in ("then_branch", "else_branch")
    }
    body = net.body(
        [(np.int64, 0), (bool, 0), (np.float32, 1)], lambda _, go, y: [go, net.Add(y, weights)]
    )
    scan = net.body(
        [(np.float32, 1)] * 2, lambda state, row: [net.Add(net.Mul(state, weights), row)]
    )
    size = net.Cast(net.Abs(net.Mul(net.Slice(weights, net.Sub(turns, turns), [1]), 5.0)), to=7)
    return [
        net.Identity(weights),
        net.CumSum(net.Add(x, weights), 0),
        net.CumSum(weights, net.Squeeze(net.Sub(turns, turns))),
        net.Compress(weights, net.Greater(x, 0.0)),
        net.If(flag, **branches),
        net.Loop(3, True, x, body=body),
        net.Scan(x, net.Expand(x, [2, 1]), body=scan, num_scan_inputs=1),
        net.Tile(x, size),
    ]


@pytest.mark.parametrize("length", [20, 20000])
def test_weights_reach_python_bodies_and_sizes(length):
    nets = [Net(), Net()]
    files = [
        net.file(*uses(net, net.constant(noise(length, seed=n)), net.input(noise(length, seed=7))))
        for n, net in enumerate(nets)
    ]
    for model, file in zip([pw.Model(file) for file in files], files, strict=True):
        assert_agree(model.run(nets[0].feeds), reference(file, nets[0].feeds), 1e-4)


def test_inspect_counts_tables(tmp_path):
    for name, model in {"a": Encoder(), "b": Encoder(head=1), "c": OTHER_WORDS}.items():
        (tmp_path / name).write_bytes(model.content)
    a, b, c = inspect(sorted(tmp_path.iterdir())).files
    assert (a.tables, a.bytes - a.bytes_shared, c.bytes - c.bytes_shared) == (1, 0, TABLE_BYTES)
    assert b.bytes - b.bytes_shared == 4 * 3 * 41
