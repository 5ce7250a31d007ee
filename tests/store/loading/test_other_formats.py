"""A store keeps, shares and restores a model of a format that only this test knows."""

import json
from dataclasses import replace

import numpy as np
import pytest

from packwell.formats.contents import ModelContents
from packwell.formats.model_files import ModelFiles
from packwell.formats.table import FORMATS
from packwell.formats.tensor_records import tensor_records
from packwell.graph.ir import FLOAT32, Graph, Node, Port, Value
from packwell.graph.load_meter import LoadMeter
from packwell.graph.passes import simplify
from packwell.graph.serialization import SerializedGraph, bytes_of
from packwell.store import Destination, Store, verify
from packwell.store.loading.sources import OpenSource
from tests.cache.weights import packed_files
from tests.graph.models import noise
from tests.store.samples import source_files

WIDTH = 24
X, BODY = noise(2, WIDTH), noise(WIDTH, WIDTH)
HEADS = {"base": BODY.T.copy(), "tuned": BODY + 1}
VOCABULARY = np.frombuffer(b"a side file", np.uint8)


class Matrices(ModelFiles):
    """A chain of products. The frame lists the matrices' names, and each is a part."""

    format = "matrices"
    imports = 0

    @staticmethod
    def split(matrices, limited):
        frame = np.frombuffer(json.dumps(list(matrices)).encode(), np.uint8)
        return [bytes_of(each).load() for each in (frame, *matrices.values())]

    @property
    def digest(self):
        return "".join(self.parts)

    def named_files(self):
        return dict(zip(["frame", *self.names], map(self.blobs.load, self.parts), strict=True))

    @property
    def names(self):
        return json.loads(self.blobs.load(self.parts[0]).tobytes())

    def in_memory(self, limited):
        return self

    def tensor(self, name):
        return self.blobs.load(self.parts[1 + self.names.index(name)])

    def changed_tensors(self, other_parts):
        pairs = zip(self.names, self.parts[1:], other_parts[1:], strict=True)
        return [name for name, own, other in pairs if own != other]

    def import_graph(self, limited, overridden=()):
        Matrices.imports += 1
        names = {Value.of(self.tensor(n).view(FLOAT32).reshape(WIDTH, -1)): n for n in self.names}
        x = y = Value(FLOAT32, 2)
        nodes = []
        for matrix, name in names.items():
            nodes.append(Node("MatMul", [y, matrix], [Value(FLOAT32)], {}, name))
            y = nodes[-1].output
        graph = Graph([Port("x", x, (-1, WIDTH))], [Port("y", y, (-1, WIDTH))], nodes)
        simplify(graph, LoadMeter(limited))
        return SerializedGraph.from_graph(graph, (), {"tensors": [*tensor_records(graph, names)]})


def put(store, name):
    matrices = {"body": BODY, "head": HEADS[name]}
    opened = OpenSource.of_contents(
        store.registrar.blobs, ModelContents("matrices", matrices, {}, "")
    )
    side_files = {"vocab.txt": opened.blobs.keep(bytes_of(VOCABULARY))}
    opened = replace(opened, source=replace(opened.source, side_files=side_files))
    with store.registrar.directory.write_lock():
        return store.registrar.put_model(Destination(name, 1, "default"), opened).registration


@pytest.mark.parametrize("lose_entries", [False, True])
def test_its_fine_tune_shares_an_import_and_outlasts_its_base(path, monkeypatch, lose_entries):
    monkeypatch.setitem(FORMATS, Matrices.format, Matrices)
    monkeypatch.setattr(Matrices, "imports", 0)
    with Store(path) as store:
        put(store, "base")
        tuned = put(store, "tuned")
        assert (tuned.type, tuned.hits, tuned.misses) == ("matrices", 1, 1)
        store.delete("base")
    assert len(source_files(path)) == 4  # the frame, two matrices, and the side file
    for file in packed_files(path) if lose_entries else ():
        file.unlink()
    with Store(path) as store:
        y = store.get("tuned").runner.run({"x": X})["y"]
        np.testing.assert_allclose(y, X @ BODY @ HEADS["tuned"], rtol=1e-4, atol=1e-4)
        assert Matrices.imports == 1
        assert [finding for finding in verify(store) if not finding.repaired] == []
        store.delete("tuned")
    assert source_files(path) == []
