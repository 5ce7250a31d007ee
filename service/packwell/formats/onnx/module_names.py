"""Reads which PyTorch module a node or a constant came from.

PyTorch has two exporters. The TorchScript one writes a path into the name of each node, as in
`/encoder/layer.0/MatMul`. The dynamo one lists the modules in each node's metadata.
"""

import re
from itertools import pairwise
from typing import NamedTuple

import onnx

_SCOPES = "pkg.torch.onnx.name_scopes"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_INPUT_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_LONGEST_PATH = 500
_SUFFIX_OF_FUSION = re.compile(r"/MatMulAddFusion$")  # ONNX Runtime's, on the name of a MatMul
_SUFFIX_OF_QUANTIZATION = re.compile(r"(_Transposed)?_quantized$")
_TORCHSCRIPT_OUTPUT = re.compile(r"/(.*/)?([A-Za-z]+)[_0-9]*_output_\d+")
_DYNAMO_OUTPUT = re.compile(r"[a-z_]+(_\d+)?")  # as `val_7` or `permute`


class ModuleScope(NamedTuple):
    """Names a module by its dotted path, which is empty for the outermost module."""

    path: str
    is_exact: bool
    """It is False for the TorchScript exporter, which names calls and numbers repeated ones."""


class ConstantName(NamedTuple):
    """Holds what a constant's name and metadata say of where its values came from."""

    name: str
    """The name in the file, without the suffix that ONNX Runtime's quantizer appends."""
    parameters: tuple[str, ...] = ()
    """The parameters that it was computed from, where the exporter lists them."""
    is_computed: bool = False
    """Whether an exporter or an optimizer has computed it, so that it is no parameter itself."""
    may_hide_calls: bool = False
    """Whether it may be the result of whole layers that were run ahead, on unknown sources."""
    scope: str | None = None
    """The path of the module that computed it last, if the name gives one."""


def scope_of(node: onnx.NodeProto) -> ModuleScope | None:
    """Return the module that a node belongs to, or None if the node does not say."""
    for entry in node.metadata_props:
        if entry.key == _SCOPES and isinstance(entry.value, str):
            # A list of the modules' paths from the outermost on, and then the node's own name.
            path = ["", "", *_quoted_strings(entry.value)][-2]
            return ModuleScope(path, is_exact=True) if len(path) <= _LONGEST_PATH else None
    name = node.name
    if not isinstance(name, str) or not name.startswith("/") or len(name) > _LONGEST_PATH:
        return None
    return ModuleScope(_torchscript_path(_SUFFIX_OF_FUSION.sub("", name)), is_exact=False)


def constant_name(
    name_in_file: str, declared: dict[str, onnx.ValueInfoProto], is_dynamo_export: bool
) -> ConstantName:
    """Parse a constant's name, with any metadata that the file has `declared` for it."""
    name = _SUFFIX_OF_QUANTIZATION.sub("", name_in_file[:_LONGEST_PATH])
    entries = declared[name].metadata_props if name in declared else ()
    metadata = {entry.key: entry.value for entry in entries if isinstance(entry.value, str)}
    if _FOLDED_FROM in metadata:
        sources = _quoted_strings(metadata[_FOLDED_FROM])
        parameters = tuple(source for source in sources if source.endswith((".weight", ".bias")))
        return ConstantName(name, parameters, is_computed=True)
    if name.startswith("onnx::"):  # TorchScript folds no product and no normalization.
        return ConstantName(name, is_computed=True)
    if output := _TORCHSCRIPT_OUTPUT.fullmatch(name):
        may_hide_calls = output[2] not in ("Constant", "Gather")
        scope = _torchscript_path(name)
        return ConstantName(name, is_computed=True, may_hide_calls=may_hide_calls, scope=scope)
    if _INPUT_KIND not in metadata and _DYNAMO_OUTPUT.fullmatch(name) and is_dynamo_export:
        return ConstantName(name, is_computed=True, may_hide_calls=True)
    return ConstantName(name)


def _quoted_strings(text: str) -> list[str]:
    return re.findall("'([^']*)'", text)


def _torchscript_path(name: str) -> str:
    """Turn a node's name into a dotted path. A Sequential, as in /head/head.0/Gemm, counts once."""
    scopes = pairwise([*name.split("/")[1:-1], ""])
    return ".".join(scope for scope, inner in scopes if not inner.startswith(f"{scope}."))
