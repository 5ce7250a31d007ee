"""Reads from a node which PyTorch module it came from, as the two exporters write that."""

import re
from itertools import pairwise

import onnx

_SCOPES = "pkg.torch.onnx.name_scopes"


def module_of(node: onnx.NodeProto) -> str | None:
    """A dotted path, which is empty for the outermost module. None if the node does not say."""
    for entry in node.metadata_props:
        if entry.key == _SCOPES and isinstance(entry.value, str):
            # A list of the modules' paths from the outermost on, and then the node's own name.
            return str(["", "", *re.findall("'([^']*)'", entry.value)][-2])
    if not isinstance(node.name, str) or not node.name.startswith("/"):
        return None
    # A Sequential appears twice: /head/head.0/Gemm.
    scopes = pairwise([*node.name.split("/")[1:-1], ""])
    return ".".join(scope for scope, inner in scopes if not inner.startswith(f"{scope}."))
