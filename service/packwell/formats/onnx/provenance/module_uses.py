"""Finds every use of each PyTorch module in a newly imported graph, or says why it cannot.

An adapter changes a module wherever it is called. A graph only has nodes, whose names tell where
they came from, so a use that has lost or changed its name would keep the base's weights.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from functools import cached_property

import numpy as np

from packwell.formats.onnx.importer import Importer
from packwell.formats.onnx.provenance.constant_uses import (
    PRODUCTS,
    ConstantUse,
    constant_uses,
    nodes_of_constants,
)
from packwell.formats.onnx.provenance.folded_constants import FoldedConstants
from packwell.graph.ir import Graph, Node, Value
from packwell.graph.module_paths import enclosing_paths
from packwell.graph.origins import ModuleRecord

# What a linear module may hold besides its product and its bias.
_LAYOUT_AND_TYPE = """Dequantize DynamicQuantize Flatten MoveAxis Reshape Squeeze Transpose
    Unsqueeze""".split()  # noqa: SIM905
_SCALINGS_OF_AN_INTEGER_PRODUCT = 2


class ModuleUses:
    """Make it before the graph is simplified, while each node still has its own label."""

    def __init__(self, graph: Graph, importer: Importer) -> None:
        self._graph = graph
        self.nodes: dict[str, list[Node]] = defaultdict(list)
        """The nodes that each path is written on."""
        for node in graph.all_nodes():
            if scope := importer.scopes.get(node.label):
                self.nodes[scope.path].append(node)
        self._parents = {outer for path in self.nodes for outer in enclosing_paths(path)}
        self._uses = list(constant_uses(graph, importer)) if self.nodes else []
        self._weights_in: dict[str, list[ConstantUse]] = defaultdict(list)
        for use in self._uses:
            if use.scope and use.role == "weight":
                self._weights_in[use.scope.path].append(use)
        self._owners = self._find_owners()
        self.parameters: dict[str, list[ConstantUse]] = defaultdict(list)
        """The uses of each module's weight and bias, over all its calls."""
        for use, path in self._owners.items():
            self.parameters[path].append(use)

    def records(self) -> tuple[dict[str, ModuleRecord[Value]], list[list[str]]]:
        """Return what is known of each module so far, and the groups of namesakes."""
        records = {path: ModuleRecord[Value]() for path in self.nodes}
        for path, uses in self.parameters.items():
            record, weights = records[path], [use for use in uses if use.role == "weight"]
            if problem := next(self._problems(path, weights), None):
                record["problem"] = problem
            biases = [use for use in uses if use.role == "bias"]
            identities = [key for use in biases for key in use.identities] or [f"{path}.bias"]
            if reader := self._other_reader(path, identities, weights[0].width):
                record["problem_if_saved"] = f"{reader.node.label} reads its bias too"
            elif weights[0].is_product_weights and (
                name := self._folded.computed_from(path, weights[0])
            ):
                record["problem_if_saved"] = f"the constant {name!r} may come from its weight"
            if full_path := _full_path(path, uses, self.nodes):
                record["full_path"] = full_path
        groups: list[list[str]] = []
        for members, uncertain in self._namesakes():
            for path in members & self.parameters.keys():
                records[path]["namesakes"] = len(groups)
            groups.append(sorted(uncertain))
        return records, groups

    def _find_owners(self) -> dict[ConstantUse, str]:
        """Give each use of a parameter to its module. A bias goes with the weight before it."""
        owners, latest = {}, {}
        for use in self._uses:
            if use.scope and use.role == "weight":
                owners[use] = latest[use.scope.path] = self._module_of(use, use.scope.path)
            elif use.scope and use.role == "bias" and use.scope.path in latest:
                owners[use] = latest[use.scope.path]
        return owners

    def _module_of(self, weight: ConstantUse, path: str) -> str:
        """The older exporter numbers a module's later calls: query, query_1, query_2."""
        first = _without_number(path)
        if first == path or (weight.scope and weight.scope.is_exact) or _is_named_for(weight, path):
            return path
        # Exporters merge equal gains, so only a name shows that a normalization is the same one.
        if not weight.is_product_weights and not _is_named_for(weight, first):
            return path
        # A path is on the calls of two modules if one is really named as the other's later call.
        earlier = self._weights_in.get(first, [])[:2]
        if any(_is_same_tensor(weight, each) for each in earlier):
            return self._module_of(weight, first)
        return path

    def _problems(self, path: str, weights: Sequence[ConstantUse]) -> Iterator[str]:
        first = weights[0]
        if not all(_is_same_tensor(first, each) for each in weights[1:]):
            yield "its nodes have different weights"
        if first.is_product_weights:
            for scope in {use.scope.path for use in weights if use.scope}:
                if label := self._foreign_nodes[scope]:
                    yield f"it computes more than a linear layer does, in {label}"
        identities = [key for use in weights for key in use.identities]
        if first.name.is_computed:
            identities.append(f"{path}.weight")
        if first.is_product_weights and self._may_have_copy(path, first):
            identities.append(first.content)
        if reader := self._other_reader(path, identities, first.constant.size):
            yield f"{reader.node.label} uses its weight too, and may be a call of it"
        if name := self._folded.hiding(path, first):
            yield f"an optimizer may have folded a call of it into the constant {name!r}"
        if any(use.node in self._before_static_quantization for use in weights):
            yield "the ranges of the static quantization after it are those of the base"

    @cached_property
    def _foreign_nodes(self) -> dict[str, str | None]:
        """For each path, the label of a node there that a linear layer would not have."""
        known = nodes_of_constants(self._graph)
        return {
            path: _foreign_node([node for node in nodes if node not in known])
            for path, nodes in self.nodes.items()
        }

    @cached_property
    def _folded(self) -> FoldedConstants:
        return FoldedConstants(use for use in self._uses if not self._is_linear_weight(use))

    def _is_linear_weight(self, use: ConstantUse) -> bool:
        """Return whether a computed constant is only a linear module's weight, transposed."""
        if not use.is_product_weights:
            return False
        if use.scope is None:
            return use.name.scope is None
        return use.scope.path not in self._parents and use.name.scope in (None, use.scope.path)

    @cached_property
    def _before_static_quantization(self) -> set[Node]:
        quantized = [node.operands[0] for node in self._graph.nodes if node.op == "Quantize"]
        return set(self._graph.needed_for(quantized))

    def _other_reader(
        self, path: str, identities: Sequence[Hashable], size: int
    ) -> ConstantUse | None:
        """Find a use of a module's tensor that is neither its own nor another module's parameter.

        A module without children that has the whole tensor is tied to it, or has equal values. An
        adapter leaves that module as it is, as PEFT does.
        """
        for key in identities:
            for (is_outside, own_size), uses in self._readers.get(key, {}).items():
                others = (use for owner, use in uses.items() if owner != path)
                if (is_outside or own_size != size) and (other := next(others, None)):
                    return other
        return None

    @cached_property
    def _readers(self) -> dict[Hashable, dict[tuple[bool, int], dict[str | None, ConstantUse]]]:
        """The uses of each tensor: by whether they are outside leaf modules, size, and owner."""
        readers: dict[Hashable, dict[tuple[bool, int], dict[str | None, ConstantUse]]] = {}
        for use in self._uses:
            keys, is_outside = use.identities, self._is_outside_leaves(use)
            if is_outside:
                keys += _suffixes(use.name.name)  # A wrapper lengthens the names of parameters.
            if self._is_copy_in_parent(use):
                keys.append(use.content)
            for key in keys:
                uses = readers.setdefault(key, {}).setdefault((is_outside, use.constant.size), {})
                uses.setdefault(self._owners.get(use), use)
        return readers

    def _is_outside_leaves(self, use: ConstantUse) -> bool:
        return use.scope is None or use.scope.path in self._parents

    def _is_copy_in_parent(self, use: ConstantUse) -> bool:
        """Return whether a module with children multiplies by a matrix that has lost its name."""
        is_unnamed = use.name.is_computed and not use.name.parameters
        return bool(use.scope and use.is_product_weights and is_unnamed) and (
            self._is_outside_leaves(use)
        )

    def _may_have_copy(self, path: str, weight: ConstantUse) -> bool:
        """Values are compared only where this holds, since models must then agree in them."""
        size = weight.constant.size
        return any((outer, size) in self._copies_in_parents for outer in enclosing_paths(path))

    @cached_property
    def _copies_in_parents(self) -> set[tuple[str, int]]:
        copies = filter(self._is_copy_in_parent, self._uses)
        return {(use.scope.path, use.constant.size) for use in copies if use.scope}

    def _namesakes(self) -> Iterator[tuple[set[str], set[str]]]:
        """Yield groups of paths that may be one module, and those that no parameter's name proves.

        A module has a second path, which ends in the same name, where its parent is shared. In the
        older exporter's files it also has one where it is passed to another module.
        """
        groups: dict[Hashable, dict[str, ConstantUse]] = defaultdict(dict)
        for use in self._uses:
            if not use.scope or use.role == "bias" or (use.scope.is_exact and not use.role):
                continue
            path = self._owners.get(use, use.scope.path)
            last_name = path if use.scope.is_exact else _without_number(path)
            for key in use.identities:
                groups[key, last_name.rpartition(".")[2]][path] = use
            # Only one of two calls may have been quantized, from a copy with another name.
            if use.is_product_weights and self._differs_in_type_from_first_call(use, path):
                first = _without_number(path)
                groups[first] |= {path: use, first: self._weights_in[first][0]}
        for group in (each for each in groups.values() if len(each) > 1):
            if uncertain := {path for path, use in group.items() if not _is_own(use, path)}:
                yield set(group), uncertain

    def _differs_in_type_from_first_call(self, use: ConstantUse, path: str) -> bool:
        first = _without_number(path)
        return first != path and any(
            each.constant.size == use.constant.size and each.constant.dtype != use.constant.dtype
            for each in self._weights_in.get(first, [])[:1]
        )


def _without_number(path: str) -> str:
    return re.sub(r"_\d+$", "", path)


def _suffixes(name: str) -> list[str]:
    return [name[place + 1 :] for place, letter in enumerate(name) if letter == "."][:-1]


def _is_named_for(use: ConstantUse, path: str) -> bool:
    return f".{use.name.name}".endswith(f".{path}.weight")


def _is_own(use: ConstantUse, path: str) -> bool:
    """Return whether a tensor that several paths have is surely the parameter of this one."""
    if use.scope and use.scope.is_exact:
        # The newer exporter merges equal tensors under one name, but only untrained ones are equal.
        return not use.is_product_weights and np.ptp(np.asarray(use.constant.data)) == 0
    return _is_named_for(use, path)


def _is_same_tensor(first: ConstantUse, second: ConstantUse) -> bool:
    if first.constant.size != second.constant.size:
        return False
    if not set(first.identities).isdisjoint(second.identities):
        return True
    return (
        first.is_product_weights and second.is_product_weights and first.content == second.content
    )


def _full_path(path: str, uses: Sequence[ConstantUse], paths: Container[str]) -> str | None:
    """The older exporter leaves out of a path what is never called, such as a ModuleDict."""
    parts = path.split(".")
    for use in uses:
        named = use.name.name.split(".")[:-1]
        if use.name.is_computed or len(named) <= len(parts) or named[-1] != parts[-1]:
            continue
        # Equal parameters are merged under one name, which may be that of a longer path.
        if any(
            ".".join(named[-length:]) in paths for length in range(len(parts) + 1, len(named) + 1)
        ):
            continue
        remaining = iter(named)
        if all(part in remaining for part in parts):
            return ".".join(named)
    return None


def _foreign_node(nodes: Sequence[Node]) -> str | None:
    """Return the label of a node that is no part of a product and its bias."""
    products = Counter(node.op for node in nodes if node.op in PRODUCTS)
    allowed = Counter(
        add=products.total(), mul=_SCALINGS_OF_AN_INTEGER_PRODUCT * products["MatMulInteger"]
    )
    for node in nodes:
        is_plumbing = node.op in _LAYOUT_AND_TYPE or node.function == "cast"
        if node.op in PRODUCTS or is_plumbing or node.output.dtype.kind != "f":
            continue
        allowed[kind := node.function or node.op] -= 1
        if allowed[kind] < 0:
            return node.label
    return None
