"""Reads which PyTorch module a node or a constant came from, as the two exporters write that."""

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
_OLDER_OUTPUT = re.compile(r"/(.*/)?([A-Za-z]+)[_0-9]*_output_\d+")
_NEWER_OUTPUT = re.compile(r"[a-z_]+(_\d+)?")  # as `val_7` or `permute`


class ModuleScope(NamedTuple):
    """A module's dotted path, which is empty for the outermost one."""

    path: str
    is_exact: bool
    """False for the older exporter, which writes the path of calls and numbers later ones."""


class ConstantName(NamedTuple):
    """What a constant's name and metadata say of where its values came from."""

    name: str
    """Without what the quantizer appends."""
    parameters: tuple[str, ...] = ()
    """The parameters that it was computed from, where the exporter lists them."""
    is_computed: bool = False
    """Whether an exporter or an optimizer has computed it, so that it is no parameter itself."""
    may_hide_calls: bool = False
    """Whether it was computed by something that runs whole layers, from sources unknown."""
    scope: str | None = None
    """The path of the module that computed it last, if the name gives one."""


def scope_of(node: onnx.NodeProto) -> ModuleScope | None:
    """Return the module that a node belongs to, or None if the node does not say."""
    for entry in node.metadata_props:
        if entry.key == _SCOPES and isinstance(entry.value, str):
            # A list of the modules' paths from the outermost on, and then the node's own name.
            path = ["", "", *_listed(entry.value)][-2]
            return ModuleScope(path, is_exact=True) if len(path) <= _LONGEST_PATH else None
    name = node.name
    if not isinstance(name, str) or not name.startswith("/") or len(name) > _LONGEST_PATH:
        return None
    return ModuleScope(_older_path(_SUFFIX_OF_FUSION.sub("", name)), is_exact=False)


def constant_name(
    written: str, declared: dict[str, onnx.ValueInfoProto], is_newer_export: bool
) -> ConstantName:
    """Read a constant's name, with what the file has `declared` about its tensors."""
    name = _SUFFIX_OF_QUANTIZATION.sub("", written[:_LONGEST_PATH])
    entries = declared[name].metadata_props if name in declared else ()
    metadata = {entry.key: entry.value for entry in entries if isinstance(entry.value, str)}
    if _FOLDED_FROM in metadata:
        sources = _listed(metadata[_FOLDED_FROM])
        parameters = tuple(each for each in sources if each.endswith((".weight", ".bias")))
        return ConstantName(name, parameters, is_computed=True)
    if name.startswith("onnx::"):  # The older exporter folds no product and no normalization.
        return ConstantName(name, is_computed=True)
    if output := _OLDER_OUTPUT.fullmatch(name):
        may_hide_calls = output[2] not in ("Constant", "Gather")
        return ConstantName(name, (), True, may_hide_calls, _older_path(name))
    if _INPUT_KIND not in metadata and _NEWER_OUTPUT.fullmatch(name) and is_newer_export:
        return ConstantName(name, is_computed=True, may_hide_calls=True)
    return ConstantName(name)


def _listed(text: str) -> list[str]:
    return re.findall("'([^']*)'", text)


def _older_path(name: str) -> str:
    # A Sequential appears twice: /head/head.0/Gemm.
    scopes = pairwise([*name.split("/")[1:-1], ""])
    return ".".join(scope for scope, inner in scopes if not inner.startswith(f"{scope}."))
