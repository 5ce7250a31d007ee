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
    """Assigns a graph's nodes and parameters to modules, and finds what would defeat an adapter.

    Make it before the graph is simplified, while each node still has its own label.
    """

    def __init__(self, graph: Graph, importer: Importer) -> None:
        self._graph = graph
        self.nodes: dict[str, list[Node]] = defaultdict(list)
        """The nodes that belong to each module's path."""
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
        """Return a record for each module's path, and the uncertain paths of each namesake group.

        Namesakes are paths that may be one and the same module: see `_namesakes`.
        """
        records = {path: ModuleRecord[Value]() for path in self.nodes}
        for path, uses in self.parameters.items():
            record = records[path]
            weights = [use for use in uses if use.role == "weight"]
            if problem := next(self._problems(path, weights), None):
                record["problem"] = problem
            if problem := self._problem_if_saved(path, weights[0], uses):
                record["problem_if_saved"] = problem
            if full_path := _full_path(path, uses, self.nodes):
                record["full_path"] = full_path
        groups: list[list[str]] = []
        for members, uncertain in self._namesakes():
            for path in members & self.parameters.keys():
                records[path]["namesakes"] = len(groups)
            groups.append(sorted(uncertain))
        return records, groups

    def _find_owners(self) -> dict[ConstantUse, str]:
        """Map each use of a parameter to its module. A bias goes with the weight before it."""
        owners = {}
        latest = {}  # the owner of the last weight at each path
        for use in self._uses:
            if use.scope and use.role == "weight":
                owners[use] = latest[use.scope.path] = self._module_of(use, use.scope.path)
            elif use.scope and use.role == "bias" and use.scope.path in latest:
                owners[use] = latest[use.scope.path]
        return owners

    def _module_of(self, weight: ConstantUse, path: str) -> str:
        """Return the path of the module whose weight is read at `path`.

        The TorchScript exporter numbers a module's later calls: query, query_1, query_2.
        """
        first = _without_number(path)
        is_exact = weight.scope is not None and weight.scope.is_exact
        if first == path or is_exact or _is_named_for(weight, path):
            return path
        # Exporters merge equal gains, so only a name shows that a normalization is the same one.
        if not weight.is_product_weights and not _is_named_for(weight, first):
            return path
        # One path has two weights if a module is really named like another's later call.
        earlier = self._weights_in.get(first, [])[:2]
        if any(_is_same_tensor(weight, use) for use in earlier):
            return self._module_of(weight, first)
        return path

    def _problems(self, path: str, weights: Sequence[ConstantUse]) -> Iterator[str]:
        """Yield each reason why an adapter of the module at `path` might give wrong results."""
        first = weights[0]
        if not all(_is_same_tensor(first, use) for use in weights[1:]):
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
        if name := self._folded.hiding_a_call(path, first):
            yield f"an optimizer may have folded a call of it into the constant {name!r}"
        if any(use.node in self._before_static_quantization for use in weights):
            yield "the ranges of the static quantization after it are those of the base"

    def _problem_if_saved(
        self, path: str, weight: ConstantUse, uses: Sequence[ConstantUse]
    ) -> str | None:
        """Return why an adapter cannot replace the whole module (`modules_to_save`), or None."""
        biases = [use for use in uses if use.role == "bias"]
        identities = [key for use in biases for key in use.identities] or [f"{path}.bias"]
        if reader := self._other_reader(path, identities, weight.width):
            return f"{reader.node.label} reads its bias too"
        if weight.is_product_weights and (name := self._folded.computed_from(path, weight)):
            return f"the constant {name!r} may come from its weight"
        return None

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
        """The nodes whose results lead to a Quantize with a fixed range."""
        quantized = [node.operands[0] for node in self._graph.nodes if node.op == "Quantize"]
        return set(self._graph.needed_for(quantized))

    def _other_reader(
        self, path: str, identities: Sequence[Hashable], size: int
    ) -> ConstantUse | None:
        """Return a use of a module's tensor that an adapter would miss, or None.

        A use of the whole tensor by another module without children does not count. That module is
        tied to this one or has equal values, and an adapter leaves it as it is, as PEFT does.
        """
        for key in identities:
            for (is_outside, read_size), uses in self._readers.get(key, {}).items():
                others = (use for owner, use in uses.items() if owner != path)
                if (is_outside or read_size != size) and (other := next(others, None)):
                    return other
        return None

    @cached_property
    def _readers(self) -> dict[Hashable, dict[tuple[bool, int], dict[str | None, ConstantUse]]]:
        """The uses of each tensor: by whether they are outside leaf modules, size, and owner."""
        readers: dict[Hashable, dict[tuple[bool, int], dict[str | None, ConstantUse]]] = {}
        for use in self._uses:
            keys = use.identities
            is_outside = self._is_outside_leaves(use)
            if is_outside:
                keys += _suffixes(use.name.name)  # A wrapper lengthens the names of parameters.
            if self._is_copy_in_parent(use):
                keys.append(use.content)
            for key in keys:
                uses = readers.setdefault(key, {}).setdefault((is_outside, use.constant.size), {})
                uses.setdefault(self._owners.get(use), use)
        return readers

    def _is_outside_leaves(self, use: ConstantUse) -> bool:
        """Return whether a use is in a module that has children, or in no known module."""
        return use.scope is None or use.scope.path in self._parents

    def _is_copy_in_parent(self, use: ConstantUse) -> bool:
        """Return whether a module with children multiplies by a matrix that has lost its name."""
        is_in_parent = use.scope is not None and use.scope.path in self._parents
        is_unnamed = use.name.is_computed and not use.name.parameters
        return is_in_parent and use.is_product_weights and is_unnamed

    def _may_have_copy(self, path: str, weight: ConstantUse) -> bool:
        """Return whether an ancestor of the module has an unnamed matrix of the weight's size.

        Only then are values compared, since models that share an import must agree in whatever is
        read.
        """
        size = weight.constant.size
        return any((outer, size) in self._copies_in_parents for outer in enclosing_paths(path))

    @cached_property
    def _copies_in_parents(self) -> set[tuple[str, int]]:
        copies = filter(self._is_copy_in_parent, self._uses)
        return {(use.scope.path, use.constant.size) for use in copies if use.scope}

    def _namesakes(self) -> Iterator[tuple[set[str], set[str]]]:
        """Yield each group of paths that may be one module, with those that no name proves apart.

        A module has a second path, which ends in the same name, where its parent is shared. In the
        TorchScript exporter's files it also has one where it is passed to another module.
        """
        groups: dict[Hashable, dict[str, ConstantUse]] = defaultdict(dict)
        for use in self._uses:
            if not use.scope or use.role == "bias":
                continue
            if use.scope.is_exact and not use.role:
                continue
            path = self._owners.get(use, use.scope.path)
            last_name = path if use.scope.is_exact else _without_number(path)
            for key in use.identities:
                groups[key, last_name.rpartition(".")[2]][path] = use
            # Only one of two calls may have been quantized, from a copy with another name.
            if use.is_product_weights and self._differs_in_type_from_first_call(use, path):
                first = _without_number(path)
                groups[first] |= {path: use, first: self._weights_in[first][0]}
        for group in groups.values():
            if len(group) == 1:
                continue
            if uncertain := {
                path for path, use in group.items() if not _surely_belongs_to(use, path)
            }:
                yield set(group), uncertain

    def _differs_in_type_from_first_call(self, use: ConstantUse, path: str) -> bool:
        first = _without_number(path)
        if first == path or not self._weights_in.get(first):
            return False
        earlier = self._weights_in[first][0].constant
        return earlier.size == use.constant.size and earlier.dtype != use.constant.dtype


def _without_number(path: str) -> str:
    return re.sub(r"_\d+$", "", path)


def _suffixes(name: str) -> list[str]:
    """Return the ends of a dotted name that have two parts or more: "b.c" for "a.b.c"."""
    return [name[place + 1 :] for place, letter in enumerate(name) if letter == "."][:-1]


def _is_named_for(use: ConstantUse, path: str) -> bool:
    return f".{use.name.name}".endswith(f".{path}.weight")


def _surely_belongs_to(use: ConstantUse, path: str) -> bool:
    """Return whether a tensor that several paths have is surely the parameter of this one."""
    if use.scope and use.scope.is_exact:
        # The dynamo exporter gives equal tensors one name, but only untrained ones are equal.
        return not use.is_product_weights and np.ptp(np.asarray(use.constant.data)) == 0
    return _is_named_for(use, path)


def _is_same_tensor(first: ConstantUse, second: ConstantUse) -> bool:
    """Return whether two uses share a constant or a name, or are matrices with equal values."""
    if first.constant.size != second.constant.size:
        return False
    if not set(first.identities).isdisjoint(second.identities):
        return True
    return (
        first.is_product_weights and second.is_product_weights and first.content == second.content
    )


def _full_path(path: str, uses: Sequence[ConstantUse], paths: Container[str]) -> str | None:
    """Return a module's path as its parameters' names give it, or None unless that is longer.

    The TorchScript exporter leaves out of a path what is never called, such as a ModuleDict.
    """
    parts = path.split(".")
    for use in uses:
        named = use.name.name.split(".")[:-1]
        if use.name.is_computed or len(named) <= len(parts) or named[-1] != parts[-1]:
            continue
        # Equal parameters are merged under one name, which may be that of a longer path.
        longer = (".".join(named[-length:]) for length in range(len(parts) + 1, len(named) + 1))
        if any(other in paths for other in longer):
            continue
        remaining = iter(named)
        if all(part in remaining for part in parts):  # `parts` is a subsequence of `named`.
            return ".".join(named)
    return None


def _foreign_node(nodes: Sequence[Node]) -> str | None:
    """Return the label of a node that is no part of a product and its bias, or None."""
    products = Counter(node.op for node in nodes if node.op in PRODUCTS)
    allowed = Counter(
        add=products.total(), mul=_SCALINGS_OF_AN_INTEGER_PRODUCT * products["MatMulInteger"]
    )
    for node in nodes:
        only_rearranges = node.op in _LAYOUT_AND_TYPE or node.function == "cast"
        if node.op in PRODUCTS or only_rearranges or node.output.dtype.kind != "f":
            continue
        kind = node.function or node.op
        allowed[kind] -= 1
        if allowed[kind] < 0:
            return node.label
    return None
