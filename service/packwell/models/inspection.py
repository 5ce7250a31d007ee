"""Reports what models need and how many weights they would share, for `packwell inspect`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from os import PathLike, fspath
from typing import Any, NamedTuple

from packwell.formats.huggingface.folder import LocalFolder
from packwell.formats.huggingface.reader import CONFIG, read_family, saved_kind, simplified_graph
from packwell.formats.huggingface.sources import onnx_file
from packwell.graph.ir import TABLE_BYTES, Graph, Node
from packwell.graph.load_meter import LoadMeter
from packwell.graph.operations.layers import layer_identity
from packwell.graph.plan import rare_nodes
from packwell.graph.serialization import bytes_of
from packwell.operators import Source, TensorSpec
from packwell.progress import Progress, reporting


@dataclass(frozen=True)
class FileReport:
    """One model's report. Sizes are those of its tables, and of layers' weights before packing.

    An unsupported model has no layers.
    """

    path: str
    opset: int | None  # None for a graph that packwell builds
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
    family: str | None = None  # the `model_type` of a graph that packwell builds
    task: dict[str, Any] | None = None  # From here on, `tasks/inspection.py` fills them.
    only_tensors: str | None = None  # why a folder takes no texts or pictures
    narrowing: dict[str, Any] | None = None  # what a precision would do to it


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
    layer_names: dict[str, str]  # by the keys of `layers`, with tables first


def inspect(paths: Sequence[str | PathLike[str]], progress: Progress | None = None) -> Inspection:
    """Import each ONNX file or `LocalFolder`, with no packing, and compare their layers."""
    files = [_read(path) for path in reporting(paths, progress, _name)]
    files_with = Counter(layer for file in files for layer in file.layers)
    reports = tuple(
        replace(
            file.report,
            bytes_shared=sum(size for layer, size in file.layers.items() if files_with[layer] > 1),
            first_difference=_first_difference(file, files[0]),
        )
        for file in files
    )
    total = sum(report.bytes for report in reports)
    distinct = sum({layer: n for file in files for layer, n in file.layers.items()}.values())
    return Inspection(reports, total, distinct, total - distinct)


def _name(path: str | PathLike[str]) -> str:
    return fspath(path)


def _first_difference(file: _Contents, first: _Contents) -> str | None:
    if file.constants and first.constants:
        digests = set(first.constants.values())
        return next((name for name, own in file.constants.items() if own not in digests), None)
    # An export names and lays out its tensors in its own way, so only layers can be compared.
    return next((name for key, name in file.layer_names.items() if key not in first.layers), None)


def _read(path: str | PathLike[str]) -> _Contents:
    if not isinstance(path, LocalFolder):
        return _read_onnx(path)
    if name := onnx_file(path):
        path.map(name)  # This names a file that is empty or a Git LFS pointer.
        return _read_onnx(path.path / name)
    family = read_family(path)
    graph, _ = simplified_graph(path, family, saved_kind(path, family))
    return _contents(path, graph, {}, family=path.settings(CONFIG)["model_type"])


def _read_onnx(path: str | PathLike[str]) -> _Contents:
    """Import and simplify an ONNX file."""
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
    operators = Counter(str(node.op_type) for node in file.proto.graph.node)
    return _contents(
        path,
        importer.graph,
        constants,
        opset=importer.opset,
        operators=dict(operators.most_common()),
        unsupported=tuple(importer.unsupported),
    )


def _contents(
    path: str | PathLike[str],
    graph: Graph,
    constants: dict[str, str],
    *,
    opset: int | None = None,
    operators: Mapping[str, int] = {},
    unsupported: tuple[str, ...] = (),
    family: str | None = None,
) -> _Contents:
    """List the layers and the tables of a graph, which is simplified unless it is unsupported."""
    nodes = [(layer_identity(node), node) for node in graph.all_nodes() if node.op == "Layer"]
    layers = [(key, _weight_bytes(node)) for key, node in nodes]
    graphs = () if unsupported else graph.all_graphs()
    kept = {value: data for each in graphs for value, data in each.constants().items()}
    large = [(bytes_of(x).digest, x) for x in kept.values() if x.nbytes >= TABLE_BYTES]
    tables = [(key, x.nbytes) for key, x in large]
    report = FileReport(
        fspath(path),
        opset,
        inputs=tuple(port.spec for port in graph.inputs),
        outputs=tuple(port.spec for port in graph.outputs),
        operators=dict(operators),
        unsupported=unsupported,
        layers=len(layers),
        bytes=sum(size for _, size in layers + tables),
        bytes_shared=0,
        first_difference=None,
        rare_path=() if unsupported else tuple(rare_nodes(graph)),
        tables=len(tables),
        family=family,
    )
    names = {key: f"the table of shape {list(x.shape)}" for key, x in large}
    names |= {key: node.label for key, node in nodes}
    return _Contents(report, dict(layers + tables), constants, names)


def _weight_bytes(layer: Node) -> int:
    sources = filter(None, (layer.attributes[name] for name in ("weights", "bias")))
    return sum(prod(source.shape) * source.dtype.itemsize for source in sources)
