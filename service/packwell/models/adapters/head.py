"""Checks what follows an adapter's head in its base: for its task, and for its number of labels."""

from collections.abc import Iterable, Mapping

from packwell.errors import InvalidParameter
from packwell.graph.ir import Graph, Node, Value
from packwell.graph.module_paths import has_part

_HEAD_NAMES = ("classifier", "score")

# These work alike for any number of labels, and leave the labels on the last axis if any.
_KEEP_THE_LAST_AXIS = ("Flatten", "Gather", "GatherND", "Map", "Reshape", "RowMap", "Softmax")
_MOVE_THE_LAST_AXIS = ("ArgExtreme", "Reduce", "Transpose")
_COMPUTE_SIZES = ("Concat", "Range", "Shape", "Unsqueeze")


def is_head(module: str) -> bool:
    """Return whether PEFT's tasks of classification save this module as their head."""
    return any(has_part(module, name) for name in _HEAD_NAMES)


def task_problem(graph: Graph, head: Mapping[Value, int | None], task: str) -> str | None:
    """Say why the outputs after a head are not the task's. `head` has its layers' ranks."""
    nodes, following = _following(graph, head)
    keeps_rank = len(head) == 1 and all(node.op in ("Map", "RowMap") for node in nodes)
    ranks = []
    for port in (port for port in graph.outputs if port.value in following):
        if port.shape is not None:
            ranks.append(len(port.shape))
        elif keeps_rank and (rank := next(iter(head.values()))):
            ranks.append(rank)
        else:
            return None
        if task == "TOKEN_CLS" and port.value.dtype.kind != "f":
            ranks[-1] += 1  # It holds the best label, in place of an axis of scores.
    if ranks and task == "TOKEN_CLS" and max(ranks) < 3:
        return "it was trained to label each token, and the base gives one answer for each text"
    if ranks and task == "SEQ_CLS" and min(ranks) >= 3:
        return "it was trained to label each text, and the base gives an answer for each token"
    return None


def change_labels(graph: Graph, head: Node, old: int, new: int) -> None:
    """Give the outputs after a layer another number of labels, if nothing relies on the old one."""
    nodes, following = _following(graph, [head.output])
    for node in nodes:
        if _relies_on_labels(node, following, old):
            raise InvalidParameter(
                f"it has {new} outputs, and the base's {node.label} needs the base's {old}"
            )
    moving = [node.output for node in nodes if node.op in _MOVE_THE_LAST_AXIS]
    _, moved = _following(graph, moving)
    for port in graph.outputs:
        if port.value not in following or not port.shape:
            continue
        if port.value not in moved and len(port.shape) > 1 and port.shape[-1] == old:
            port.shape = (*port.shape[:-1], new)
        else:
            port.shape = tuple(-1 if size == old else size for size in port.shape)


def _following(graph: Graph, starts: Iterable[Value]) -> tuple[list[Node], set[Value]]:
    """Return the nodes that depend on some values, and all those values with their results."""
    values, nodes = set(starts), []
    for node in graph.nodes:
        if not values.isdisjoint(node.operands):
            nodes.append(node)
            values.update(node.outputs)
    return nodes, values


def _relies_on_labels(node: Node, following: set[Value], labels: int) -> bool:
    """Return whether a node after the head might go wrong with another number of labels."""
    if node.op in _COMPUTE_SIZES and node.output.dtype.kind == "f":
        return True
    if node.op not in (*_KEEP_THE_LAST_AXIS, *_MOVE_THE_LAST_AXIS, *_COMPUTE_SIZES):
        return True
    others = [value for value in node.operands if value not in following]
    constants = [value for value in others if value.is_constant or value.weight]
    if node.op in ("Map", "RowMap"):
        return not all(value.is_one_number for value in constants)
    if node.op == "Gather":  # A choice of labels by their numbers would mean other labels now.
        is_of_scores = node.output.dtype.kind == "f"
        return is_of_scores and bool(constants) and node.attributes.get("axis", 0) != 0
    if node.op in ("Concat", "Reshape"):
        if node.op == "Reshape" and len(constants) < len(others):
            return True  # Its sizes are computed from something else.
        return any(value.data is None or labels in value.data for value in constants)
    return False
