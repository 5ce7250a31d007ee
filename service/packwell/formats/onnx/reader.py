"""Reads an ONNX file into a simplified graph.

The `onnx` package is slow to load, and a restart needs none of it, so it is imported on first use.
"""

from collections.abc import Collection
from os import PathLike

from packwell.graph.load_meter import LoadMeter
from packwell.graph.serialization import SerializedGraph


def import_onnx(
    source: str | PathLike[str] | bytes,
    *,
    fuse: bool = True,
    limited: bool = True,
    overridden: Collection[str] = (),
) -> SerializedGraph:
    """Import and simplify a path or a file's bytes.

    Without `fuse`, no nodes are fused. Without `limited`, the limits on loading are lifted.
    The initializers that are `overridden` become inputs.
    """
    from packwell.formats.onnx.importer import Importer
    from packwell.formats.onnx.model_file import ModelFile
    from packwell.formats.onnx.provenance.recording import Provenance
    from packwell.graph.passes import simplify

    meter = LoadMeter(limited)
    file = ModelFile(source, meter)
    importer = Importer(file, overridden)
    graph = importer.whole_graph()
    provenance = Provenance(graph, importer)
    simplify(graph, meter, fuse)
    serialized = SerializedGraph.from_graph(graph, importer.defaults, provenance.records())
    if importer.defaults:
        again = file.source_again()
        serialized.reimport = lambda names: import_onnx(
            again(), fuse=fuse, limited=limited, overridden=names
        )
    return serialized


def inline_external_data(path: str | PathLike[str]) -> bytes:
    """Return the model as one file, with its external data inside."""
    from packwell.formats.onnx.model_file import inlined

    return inlined(path)
