"""A registry that is damaged, shared with a reader, or from an earlier release."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import packwell as pw
from packwell.formats.onnx.reader import import_onnx
from packwell.graph import load_meter
from packwell.store import Store, verify
from tests.cache.weights import fingerprint
from tests.graph import costly
from tests.graph.test_exactness import leaky_function
from tests.store.samples import Network, Upsampler, in_format_1, source_files
from tests.store.test_recovery import SAMPLES, check_all, edit_registry, fill


def spoil(path, text):
    """Flip a bit wherever the registry's file holds `text`."""
    file = path / "registry.sqlite"
    content = file.read_bytes()
    assert text in content
    file.write_bytes(content.replace(text, text[:-1] + bytes([text[-1] ^ 1])))


def a_digest(path, name):
    query = "SELECT digest FROM tensors JOIN registrations USING (serial) WHERE name = ?"
    return edit_registry(path, query, name)[0][0].encode()


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE registrations SET definition = replace(definition, '[2, 2]', '[3, 2]')",
        "UPDATE registrations SET summary = 'z' || summary WHERE name = 'up'",
        "UPDATE registrations SET name = 'uq' WHERE name = 'up'",
        "UPDATE tensors SET digest = 'f' || substr(digest, 1, 63) WHERE serial = 2",
        "DELETE FROM registrations WHERE name = 'up'",
    ],
)
def test_a_damaged_record_is_mended_from_its_copy(path, statement, read_only):
    fill(path)
    sources = source_files(path)
    edit_registry(path, statement)
    with Store(path, read_only=read_only) as store:
        check_all(store)
        (problem,) = verify(store)
        assert (problem.kind, problem.users, problem.repaired) == ("record", ("up",), not read_only)
        assert verify(store) == []
    assert source_files(path) == sources


@pytest.mark.parametrize("part", ["definition", "summary"])
def test_a_record_lost_with_its_copy_is_refused_by_name_and_costs_no_source(path, part):
    fill(path, "hard")
    sources = source_files(path)
    spoil(path, a_digest(path, "net") if part == "definition" else b'"type": "onnx')
    with Store(path) as store:
        assert [each.label for each in store.restore_all()] == ["net:1"]
        with pytest.raises(pw.InvalidState, match=r"'net:1'.*record in the registry is damaged"):
            store.get("net")
        SAMPLES["up"].check(store, "up")
        assert (("net:1",), False) in [(each.users, each.repaired) for each in verify(store)]
        assert source_files(path) == sources
        store.put_model("net", SAMPLES["net"].content)
        check_all(store)
        assert verify(store) == []


def test_an_unreadable_record_of_format_1_stops_no_other(path):
    fill(path)
    in_format_1(path)
    edit_registry(path, "UPDATE registrations SET summary = 'z' || summary WHERE name = 'net'")
    with Store(path) as store:
        assert [each.label for each in store.restore_all()] == ["net:1"]
        SAMPLES["up"].check(store, "up")


def test_opening_read_only_beside_a_writer_loses_no_write(store):
    def put_from_another_process(name):
        script = (
            "import sys; from packwell.store import Store\n"
            "with Store(sys.argv[1]) as store:\n"
            "    store.put_operator(sys.argv[2], 'max_pooling2d', {'pool_size': 2}, {})"
        )
        subprocess.run([sys.executable, "-c", script, store.path, name], check=True)

    Upsampler(1).put(store, "a")
    Store(store.path, read_only=True).close()
    put_from_another_process("b")
    Upsampler(2).put(store, "c")
    put_from_another_process("d")
    store.close()
    with Store(store.path) as reopened:
        assert [each.name for each in reopened.registrations()] == ["a", "b", "c", "d"]


@pytest.mark.parametrize("state", [None, "soft", "hard", "read-only"])
def test_a_graph_from_an_older_importer_is_imported_again(path, state):
    with Store(path) as store:
        store.put_model("leaky", leaky_function(18))
    fill(path, state if state != "read-only" else "hard")
    in_format_1(path)
    query = "SELECT definition FROM registrations WHERE name = 'leaky'"
    definition = json.loads(edit_registry(path, query)[0][0])
    wrong = import_onnx(leaky_function(18, slope=0.01)).to_json()
    change = "UPDATE registrations SET definition = ? WHERE name = 'leaky'"
    edit_registry(path, change, json.dumps(definition | {"blueprint": wrong}))
    before = fingerprint(path)
    for _ in range(2):
        with Store(path, read_only=state == "read-only") as store:
            (y,) = store.get("leaky").runner.run({"x": np.float32([-2])}).values()
            stats = check_all(store)
            assert (y.tolist(), stats.hits, stats.misses) == ([-1], 0, 3)
            assert store.registrations(name="net")[0].misses == 2
    assert (fingerprint(path) == before) == (state == "read-only")


def test_a_stored_models_default_is_overridden_past_the_limits(store, monkeypatch):
    model = onnx.load_from_string(costly.nested_functions(6))
    (x,) = model.graph.input
    model.graph.initializer.append(numpy_helper.from_array(np.float32([1]), x.name))
    store.put_model("deep", model.SerializeToString())
    expected = pw.Model(costly.nested_functions(6)).run({x.name: np.float32([-2])})
    monkeypatch.setattr(load_meter, "_NODES", 10)
    assert store.get("deep").runner.run({x.name: np.float32([-2])}) == expected


def test_a_stored_model_is_never_past_the_limits(path, monkeypatch):
    content = costly.nested_functions(6)
    with Store(path) as store:
        store.put_model("deep", content)
    in_format_1(path)
    monkeypatch.setattr(load_meter, "_NODES", 10)
    with Store(path) as store:
        assert store.restore_all() == []
        store.put_model("deep", content)
        with pytest.raises(pw.TooLarge):
            store.put_model("new", costly.nested_functions(5))


@pytest.mark.parametrize("replaced", [False, True])
def test_no_write_is_acknowledged_once_the_folder_is_gone(store, replaced):
    shutil.rmtree(store.path)
    if replaced:
        Store(store.path).close()
    with pytest.raises(pw.Unavailable, match="removed"):
        store.put_model("net", Network(1).content)
