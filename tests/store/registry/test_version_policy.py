"""A configuration belongs to its name, and holds through pushes, deletions and restarts."""

import shutil

import pytest

import packwell as pw
from packwell.store import Store, pack, verify
from tests.server.samples import scaler
from tests.store.repositories import ALL, ONLY_1, factor, in_service, write
from tests.store.test_recovery import edit_registry
from tests.support.encoder import FEEDS, Encoder, assert_logits
from tests.support.paths import STORE_FIXTURES

FORMAT_3 = STORE_FIXTURES / "configurations-of-format-3"
THREE_CHANNELS = 'max_batch_size: 8 input { name: "x" dims: [3, -1, -1] }'


@pytest.fixture
def models(tmp_path):
    return write(tmp_path / "models", {"net/1/model.onnx": 1, "net/config.pbtxt": ONLY_1})


def errors(store, models):
    return [str(each.error) for each in store.sync_models(models) if each.error]


def test_a_version_outside_the_policy_is_unavailable(store, other, models):
    store.sync_models(models)
    store.sync_models(write(models, {"net/2/model.onnx": 2}))
    assert (factor(other, "net"), in_service(other, "net")) == (1, [1])
    with pytest.raises(pw.NotFound, match="outside the version policy"):
        other.get("net", 2)
    store.sync_models(write(models, {"net/config.pbtxt": ""}))
    assert (factor(other, "net"), in_service(other, "net")) == (2, [2])
    with pytest.raises(pw.NotFound, match="outside the version policy"):
        other.get("net", 1)


def test_the_policy_outlasts_pushes_replacements_and_restarts(store, other, models):
    store.sync_models(models)
    assert not store.put_model("net", scaler(2), version="next").registration.ready
    assert factor(other, "net") == 1
    store.put_model("net", scaler(7), version=1)
    store.put_model("net", scaler(3))
    store.unload("net")
    store.load("net")
    with Store(store.path) as restarted:
        assert (factor(restarted, "net"), in_service(restarted, "net")) == (7, [1])
    store.delete("net", version=1)
    with pytest.raises(pw.NotFound, match="outside the version policy"):
        other.get("net")
    store.delete("net")
    store.put_model("net", scaler(4), version=4)
    assert factor(other, "net") == 4


def test_the_latest_versions_follow_pushes_and_deletions(store, other, models):
    latest = {"net/config.pbtxt": "version_policy { latest { num_versions: 2 } }"}
    store.sync_models(write(models, latest))
    for version, expected in [(5, [1, 5]), (7, [5, 7]), (3, [5, 7]), (6, [6, 7]), (7, [6, 7])]:
        store.put_model("net", scaler(version), version=version)
        assert in_service(other, "net") == expected
    for version, expected in [(7, [5, 6]), (3, [5, 6]), (5, [1, 6]), (6, [1])]:
        store.delete("net", version=version)
        assert (in_service(other, "net"), factor(other, "net")) == (expected, expected[-1])
    assert verify(store) == []


def test_a_push_must_fit_the_configuration(store, models):
    store.sync_models(write(models, {"net/config.pbtxt": THREE_CHANNELS}))
    for version in (1, 2):
        with pytest.raises(pw.InvalidParameter, match=r"does not fit.*\[-1, 4, -1, -1\]"):
            store.put_model("net", scaler(2, channels=4), version=version)
    assert (factor(store, "net"), store.caches.stats("default").entries) == (1, 1)


def test_only_the_selected_versions_must_be_sound_and_fit(store, models):
    files = {"net/1/model.onnx": scaler(1, 4), "net/2/model.onnx": b"junk", "net/3/model.onnx": 3}
    assert errors(store, write(models, files | {"net/config.pbtxt": THREE_CHANNELS})) == []
    assert factor(store, "net") == 3
    store.delete("net", version=3)
    with pytest.raises(pw.NotFound, match="does not fit the configuration"):
        store.get("net")


def test_a_file_and_its_configuration_change_together_or_not_at_all(store, other, models):
    store.sync_models(write(models, {"net/config.pbtxt": THREE_CHANNELS}))
    assert "does not fit" in errors(store, write(models, {"net/1/model.onnx": scaler(2, 4)}))[0]
    assert factor(other, "net") == 1
    four_channels = THREE_CHANNELS.replace("[3", "[4")
    assert errors(store, write(models, {"net/config.pbtxt": four_channels})) == []
    assert other.get("net").runner.inputs[0].shape[1] == 4


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"net/config.pbtxt": f"{ONLY_1} max_batchsize: 8"}, "max_batchsize"),
        ({"net/config.pbtxt": "version_policy { specific { versions: 9 } }"}, "version 9"),
        ({"net/config.pbtxt": 'default_model_filename: "absent.onnx"'}, "absent.onnx"),
        ({"net/config.pbtxt": "sequence_batching {}"}, "sequence_batching"),
        ({"net/config.pbtxt": 'backend: "python"'}, "python"),
        ({"net/config.pbtxt": "", "net/3/model.onnx": b"junk"}, "version 3"),
        ({"net/config.pbtxt": ALL, "net/3/.keep": ""}, "version 3"),
    ],
)
def test_under_a_bad_configuration_only_what_was_served_goes_on(store, models, change, words):
    store.sync_models(models)
    write(models, change | {"net/1/model.onnx": 7, "net/2/model.onnx": 2})
    assert words in errors(store, models)[0]
    assert (factor(store, "net"), len(store.registrations())) == (1, 1)
    with Store(store.path.with_name("fresh")) as fresh:
        assert words in errors(fresh, models)[0]
        assert fresh.registrations() == []
    with pytest.raises(pw.Error, match=words):
        pack(store.path.with_name("packed"), models)


def test_adapters_stay_on_the_version_of_their_base_that_is_served(store, tmp_path):
    held, newer = Encoder(), Encoder(head=1)
    files = {"encoder/1/model.onnx": held.content, "encoder/config.pbtxt": ONLY_1}
    models = write(tmp_path / "models", files)
    merged = held.adapter(models / "a-tenant/1")
    store.sync_models(models)
    actions = store.sync_models(write(models, {"encoder/2/model.onnx": newer.content}))
    assert [each.action for each in actions if each.name == "a-tenant"] == ["unchanged"]
    store.put_adapter("pushed", models / "a-tenant/1")
    for name in ("a-tenant", "pushed"):
        assert store.registrations(name=name)[0].parameters["adapter"]["base_version"] == 1
        assert_logits(store.get(name).runner.run(FEEDS), merged.logits)
    store.sync_models(write(models, {"encoder/config.pbtxt": ALL}))
    assert store.registrations(name="a-tenant")[0].parameters["adapter"]["base_version"] == 2


@pytest.mark.parametrize("table", ["names", "name_copies"])
def test_a_damaged_configuration_is_mended_from_its_copy(path, models, table):
    with Store(path) as store:
        store.sync_models(write(models, {"net/2/model.onnx": 2}))
    edit_registry(path, f"UPDATE {table} SET record = replace(record, '[1]', '[2]')")
    with Store(path) as store:
        store.put_model("net", scaler(3), version=3)
        assert [problem.repaired for problem in verify(store)] == [True]
        assert (factor(store, "net"), in_service(store, "net")) == (1, [1])


def test_a_name_whose_configuration_is_lost_serves_nothing_until_it_has_one(path, models):
    with Store(path) as store:
        store.sync_models(write(models, {"net/2/model.onnx": 2}))
    for table in ("names", "name_copies"):
        edit_registry(path, f"UPDATE {table} SET record = replace(record, '[1]', '[2]')")
    with Store(path) as store:
        with pytest.raises(pw.NotFound, match="record is damaged"):
            store.get("net")
        assert not all(problem.repaired for problem in verify(store))
        store.sync_models(models)
        assert (factor(store, "net"), in_service(store, "net")) == (1, [1])


@pytest.mark.parametrize("mode", ["writable", "read-only", "damaged"])
def test_the_configurations_of_format_3_hold(path, mode):
    """In this store of 3b4fd69, each version of `scaler` multiplies by its number.

    `held` has `specific { versions: 1 }`, its version 2 came from the folder, and 3 was pushed.
    `shaped` has a batch of 4, dims, a reshape, labels and a warm-up file. `plain` has no
    configuration, and `absurd` has a warm-up with the dims [0, 2^62].
    """
    shutil.copytree(FORMAT_3, path)
    if mode == "damaged":
        edit_registry(path, "UPDATE registrations SET summary = 'z' || summary WHERE version = 1")
    with Store(path, read_only=mode == "read-only") as store:
        assert store.restore_all() == []
        served = {name: in_service(store, name) for name in ("held", "shaped", "plain", "absurd")}
        assert served == {"held": [1], "shaped": [2], "plain": [1, 2], "absurd": [1]}
        assert [factor(store, name) for name in served] == [1, 2, 2, 1]
        record = store.get("shaped").registration
        x = record.signature.inputs["x"]
        assert (x.shape, x.model_shape) == ((-1, 12), (-1, 3, 2, 2))
        assert record.signature.max_batch_size == 4
        assert record.signature.labels == {"means": ["red", "green", "blue"]}
        assert list(record.config.warm_up_files.values()) == [bytes(range(48)).hex()]
        assert [problem for problem in verify(store) if problem.kind == "source"] == []
