"""Reports what ONNX files need and how many weights they would share, for `packwell inspect`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from os import PathLike
from typing import NamedTuple

from packwell.graph.ir import TABLE_BYTES, Node
from packwell.graph.load_meter import LoadMeter
from packwell.graph.operations.layers import layer_identity
from packwell.graph.plan import rare_nodes
from packwell.graph.serialization import bytes_of
from packwell.operators import Source, TensorSpec
from packwell.progress import Progress, reporting


@dataclass(frozen=True)
class FileReport:
    """One file's report. Sizes are those of its tables, and of layers' weights before packing.

    An unsupported model has no layers.
    """

    path: str
    opset: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    operators: dict[str, int]
    unsupported: tuple[str, ...]
    layers: int
    bytes: int
    bytes_shared: int  # in layers and tables that another of the files has too
    first_difference: str | None  # the first constant that the first file does not have
    rare_path: tuple[str, ...] = ()  # the nodes that NumPy would compute
    tables: int = 0


@dataclass(frozen=True)
class Inspection:
    """The files' reports, and their bytes: in all, without repeats, and the difference."""

    files: tuple[FileReport, ...]
    bytes: int
    distinct_bytes: int
    bytes_shared: int


class _Contents(NamedTuple):
    """One file's report, with what it takes to compare that file with others."""

    report: FileReport
    layers: dict[str, int]  # bytes, by all that a cache key depends on
    constants: dict[str, str]  # digests by name, in order of use


def inspect(paths: Sequence[str | PathLike[str]], progress: Progress | None = None) -> Inspection:
    """Import each file, without packing anything, and compare their layers."""
    files = [_read(path) for path in reporting(paths, progress, str)]
    files_with = Counter(layer for file in files for layer in file.layers)
    first = set(files[0].constants.values()) if files else set()
    reports = tuple(
        replace(
            file.report,
            bytes_shared=sum(size for layer, size in file.layers.items() if files_with[layer] > 1),
            first_difference=next((n for n, d in file.constants.items() if d not in first), None),
        )
        for file in files
    )
    total = sum(report.bytes for report in reports)
    distinct = sum({layer: n for file in files for layer, n in file.layers.items()}.values())
    return Inspection(reports, total, distinct, total - distinct)


def _read(path: str | PathLike[str]) -> _Contents:
    """Import and simplify one file, and list its layers, tables and constants."""
    from packwell.formats.onnx.importer import Importer
    from packwell.formats.onnx.model_file import ModelFile
    from packwell.graph.passes import simplify

    file = ModelFile(path, LoadMeter())
    importer = Importer(file)
    constants = {
        n: Source.of(v.data).digest for n, v in importer.constants.items() if v.data is not None
    }
    if not importer.unsupported:
        simplify(importer.graph, file.meter)
    layers = [
        (layer_identity(node), _weight_bytes(node))
        for node in importer.graph.all_nodes()
        if node.op == "Layer"
    ]
    graphs = () if importer.unsupported else importer.graph.all_graphs()
    kept = {value: data for graph in graphs for value, data in graph.constants().items()}
    tables = [(bytes_of(x).digest, x.nbytes) for x in kept.values() if x.nbytes >= TABLE_BYTES]
    report = FileReport(
        str(path),
        importer.opset,
        inputs=tuple(port.spec for port in importer.graph.inputs),
        outputs=tuple(port.spec for port in importer.graph.outputs),
        operators=dict(Counter(str(node.op_type) for node in file.proto.graph.node).most_common()),
        unsupported=tuple(importer.unsupported),
        layers=len(layers),
        bytes=sum(size for _, size in layers + tables),
        bytes_shared=0,
        first_difference=None,
        rare_path=() if importer.unsupported else tuple(rare_nodes(importer.graph)),
        tables=len(tables),
    )
    return _Contents(report, dict(layers + tables), constants)


def _weight_bytes(layer: Node) -> int:
    sources = filter(None, (layer.attributes[name] for name in ("weights", "bias")))
    return sum(prod(source.shape) * source.dtype.itemsize for source in sources)
