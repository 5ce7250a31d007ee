"""Folders and ONNX files whose weights are narrow, as they were saved or by a `precision`."""

import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save, save_file

import packwell as pw
from packwell.formats.huggingface.archive import FolderArchive
from packwell.models import precision as precision_module
from packwell.store import Store
from packwell_kernels.codegen import compiler
from tests.formats.huggingface import small_bert
from tests.graph.models import Net, noise
from tests.models import tenants
from tests.models.test_merging import item_for, run
from tests.store.loading.test_folders import pipeline
from tests.support import encoder
from tests.tasks.folders import WORDS, write

TEXTS = ["a", "a b c b a", "c " * 30]
SIDES = {32: 128, 40: 300}  # from those of `small_bert`, to ones that are worth narrowing
NARROW = [np.float16, ml_dtypes.bfloat16]
precisions = pytest.mark.parametrize("precision", ["int8", "bf16"])


def wide_tensors(shapes, seed=0):
    sized = {name: [SIDES.get(n, n) for n in shape] for name, shape in shapes.items()}
    return {
        name: noise(*shape, seed=seed + number) / (11 if len(shape) == 2 else 2)
        for number, (name, shape) in enumerate(sized.items())
    }


def bert(folder, rounded_to=np.float32, saved_as=None, own=()):
    shapes = {name: x.shape for name, x in small_bert.tensors(layers=2).items()}
    tensors = wide_tensors(shapes) | wide_tensors({name: shapes[name] for name in own}, 100)
    stored = {
        name: x.astype(rounded_to).astype(saved_as or rounded_to) for name, x in tensors.items()
    }
    config = {name: SIDES.get(n, n) for name, n in small_bert.CONFIG.items()}
    files = {"config.json": config | {"num_hidden_layers": 2}, "vocab.txt": "\n".join(WORDS)}
    return write(folder, files | {"model.safetensors": save(stored)})


def lora(folder, **options):
    modules = [*small_bert.linears(0), "embeddings.word_embeddings"]
    file = (
        small_bert.lora_folder(folder, modules, labels=0, **options) / "adapter_model.safetensors"
    )
    save_file(wide_tensors({name: x.shape for name, x in load_file(file).items()}), file)
    return folder


def nbytes(model):
    return sum(entry.nbytes for entry in (*model.entries, *model.tables))


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("narrow", NARROW)
@pytest.mark.parametrize("options", [None, {}, {"use_dora": True}], ids=str)
def test_a_narrow_checkpoint_takes_half_the_bytes_for_the_same_answer(narrow, options, tmp_path):
    adapter = None if options is None else lora(tmp_path / "adapter", **options)
    own, wide = (
        pw.Encoder(bert(tmp_path / name, narrow, saved_as), adapter=adapter)
        for name, saved_as in {"own": narrow, "wide": np.float32}.items()
    )
    assert distance(own.embed(TEXTS), wide.embed(TEXTS)) < 1e-6
    assert adapter or nbytes(own.model) < 0.51 * nbytes(wide.model)


@pytest.mark.parametrize("narrow", NARROW)
@pytest.mark.parametrize("precision", [None, "int8"])
def test_fine_tunes_of_a_narrow_checkpoint_share_its_import(
    narrow, precision, tmp_path, monkeypatch
):
    own = ["embeddings.word_embeddings.weight", "embeddings.LayerNorm.bias"]
    own += [f"{small_bert.linears(1)[0]}.{part}" for part in ("weight", "bias")]
    tuned = bert(tmp_path / "tuned", narrow, own=own)
    expected = pw.Encoder(tuned, precision=precision).embed(TEXTS)
    with Store(tmp_path / "store") as store:
        store.put_model("base", bert(tmp_path / "base", narrow), precision=precision)
        monkeypatch.delattr(FolderArchive, "import_graph")
        assert store.put_model("tuned", tuned, precision=precision).registration.misses == 2
    shutil.rmtree(tmp_path / "store/caches")
    with Store(tmp_path / "store") as store:
        np.testing.assert_array_equal(pipeline(store, "tuned").embed(TEXTS), expected)


@pytest.mark.parametrize("saved_as", [np.float32, *NARROW])
@pytest.mark.parametrize(
    ("precision", "size", "error"), [("int8", 0.27, 0.02), ("bf16", 0.51, 0.01)]
)
def test_a_precision_narrows_layers_and_tables(saved_as, precision, size, error, tmp_path):
    wide = pw.Encoder(bert(tmp_path / "wide", saved_as, np.float32))
    narrow = pw.Encoder(bert(tmp_path / "narrow", saved_as), precision=precision)
    kernels = compiler.loaded.kernels
    assert distance(narrow.embed(TEXTS), wide.embed(TEXTS)) < error
    assert nbytes(narrow.model) < size * nbytes(wide.model)
    assert compiler.loaded.kernels == kernels


@precisions
def test_an_adapter_hits_its_bases_entries_and_keeps_its_effect(precision, tmp_path):
    base, adapter, cache = bert(tmp_path / "base"), lora(tmp_path / "adapter"), pw.WeightsCache()
    plain = pw.Encoder(base, precision=precision, cache=cache)
    adapted = pw.Encoder(base, adapter=adapter, precision=precision, cache=cache)
    assert {e.key for e in plain.model.entries} == {e.key for e in adapted.model.entries if e.hit}
    expected = pw.Encoder(base, adapter=adapter).embed(TEXTS)
    assert distance(adapted.embed(TEXTS), expected) < 0.01
    assert distance(plain.embed(TEXTS), expected) > 0.04


def test_each_precision_has_keys_of_its_own_that_never_change(tmp_path):
    net = Net()
    rows = net.Gather(np.float32(np.arange(1 << 14).reshape(128, 128)), net.input([1]))
    file = net.file(net.MatMul(rows, np.eye(128, dtype=np.float32)))
    models = {each: pw.Model(file, precision=each) for each in (None, "int8", "bf16")}
    keys = {name: [e.key[:8] for e in (*m.entries, *m.tables)] for name, m in models.items()}
    assert keys == {
        None: ["0a4ada49", "591f05f1"],
        "int8": ["28a4e2ba", "065b5556"],
        "bf16": ["819cdece", "f82f3be8"],
    }


@precisions
@pytest.mark.parametrize("threads", [1, 2])
def test_an_answer_has_the_same_bits_alone_and_merged(precision, threads, tmp_path, monkeypatch):
    monkeypatch.setattr(precision_module, "_FEWEST_WEIGHTS", small_bert.WIDTH**2)
    root, rng = tenants.write_tenants(tmp_path), np.random.default_rng(0)
    options = {"cache": pw.WeightsCache(), "pool": pw.ThreadPool(threads), "precision": precision}
    models = [tenants.encoder_of(root, n, **options).model for n in sorted(tenants.ADAPTERS)]
    items = [item_for(models[0], n, seed=n) for n in (1, 2, 7, 13, 40)]
    alone = {(model, item): run([(model, item)])[0] for model in models for item in items}
    assert run([(tenants.encoder_of(root, "alike").model, items[2])]) != [
        alone[models[0], items[2]]
    ]
    pairs = list(alone)
    for size in (2, 9, len(pairs)):
        chosen = [pairs[n] for n in rng.permutation(len(pairs))[:size]]
        assert run(chosen) == [alone[pair] for pair in chosen]


@precisions
@pytest.mark.parametrize("adapted", [False, True])
def test_an_export_with_padding(precision, adapted, tmp_path, pools):
    base = encoder.Encoder(width=256)
    expected = base.adapter(tmp_path, saved=("words", "layer.0.query")) if adapted else base
    options = {"adapter": tmp_path if adapted else None, "pool": pools[adapted]}
    narrow, wide = (pw.Model(base.content, precision=p, **options) for p in (precision, None))
    assert 0 < distance(narrow.run(encoder.FEEDS)["logits"], expected.logits) < 0.1
    assert nbytes(narrow) < 0.6 * nbytes(wide) and not narrow.mixes_rows


@precisions
def test_tables_keep_their_checks_and_rows_of_any_size(precision):
    table = noise(300, 100) * np.logspace(-15, 6, 300, dtype=np.float32)[:, None]
    table[1] = 0
    net = Net()
    model = pw.Model(net.file(net.Gather(table, net.input([[0]]))), precision=precision)
    ((rows,),) = model.run({"x0": np.arange(-300, 0)[None]}).values()
    assert model.narrowed == 1
    assert (abs(rows - table).max(1) <= abs(table).max(1) / 253).all()
    with pytest.raises(pw.InvalidParameter, match="300"):
        model.run({"x0": np.int64([[300]])})


@pytest.mark.parametrize("odd", [np.nan, -np.inf, -3.4e38, -1e9])
def test_a_table_that_int8_cannot_hold_is_refused(odd):
    net, table = Net(), noise(300, 100)
    table[299, 5] = odd
    with pytest.raises(pw.UnsupportedParameter, match=r"table of shape \[300, 100\] holds .*bf16"):
        net.run(net.Gather(table, net.input([0])), precision="int8")


@precisions
@pytest.mark.parametrize("masked", [-np.inf, -1e4])
@pytest.mark.parametrize("use", ["softmax", "after a layer", "attention", "choice"])
def test_a_table_of_masks_is_left_alone(precision, masked, use):
    net, table = Net(), np.where(np.tri(256), noise(256, 256), np.float32(masked))
    rows = net.Gather(table, net.input([0, 5, 100, 255]))
    queries = net.input(noise(4, 8))
    keys = noise(8, 256) if use == "after a layer" else net.input(noise(8, 256))
    scores = net.Add(net.MatMul(queries, keys), rows)
    y = net.ArgMax(scores, axis=1) if use == "choice" else net.Softmax(scores)
    y = net.MatMul(y, net.input(noise(256, 8))) if use == "attention" else y
    np.testing.assert_array_equal(net.run(y, precision=precision), net.run(y))


@precisions
def test_what_a_precision_leaves_alone(precision):
    net, table = Net(), noise(200, 128)
    small = net.MatMul(net.input(noise(2, 128)), noise(128, 127))
    convolved = net.Conv(net.input(noise(1, 128, 3, 3)), noise(128, 128, 1, 1))
    read_whole = net.Add(net.Gather(table, net.input([3])), net.initializers[-1].name)
    integers = net.Gather(np.arange(1 << 14).reshape(-1, 32), net.input([3]))
    outputs = small, convolved, read_whole, integers
    for actual, expected in zip(
        net.run(*outputs, precision=precision), net.run(*outputs), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


@precisions
def test_layers_within_a_branch_are_narrowed(precision):
    net = Net()
    x = net.input(noise(3, 128))
    branches = [
        net.body([], lambda n=n: [net.MatMul(x, noise(128, 128, seed=n))]) for n in range(2)
    ]
    y = net.If(net.input(True), then_branch=branches[0], else_branch=branches[1])
    assert 1e-4 < distance(net.run(y, precision=precision), net.run(y)) < 0.02


@pytest.mark.parametrize("wrong", ["INT8", "f32", "", 8, ["int8"]])
def test_an_unknown_precision_is_refused(wrong, tmp_path):
    with pytest.raises(pw.InvalidParameter, match="'int8' or 'bf16'"):
        pw.Encoder(tmp_path, precision=wrong)
    with pytest.raises(pw.InvalidParameter, match="'int8' or 'bf16'"):
        pw.Model(b"", precision=wrong)
