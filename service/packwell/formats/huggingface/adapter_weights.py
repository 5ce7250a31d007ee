"""Gives an adapter's tensors to a graph that is being written, by their modules' exact names."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.peft.adapter import Adapter, Lora
from packwell.graph.ir import FLOAT32, Graph, Value
from packwell.graph.origins import LayerRecord, ModuleRecord, Origins

# The last layer of each family's head, whose outputs are the labels.
_LAST_LAYERS = ("classifier.out_proj", "classifier.1", "classifier", "score")
_TOKEN_TABLES = ("embeddings.word_embeddings", "embeddings.tok_embeddings", "embed_tokens")
_MOST_NAMES = 12  # in a message
_INPUTS_AT_ONCE = 1024  # of a weight, while its norms are computed


class AdapterWeights:
    """Notes what the graph takes of an adapter, so that one which is applied in part is refused.

    The family's `prefix` is left out of every path: the adapter has it if it was trained on a model
    with a head, and the base has it if it was saved with one. Both sides get the `renames`.
    """

    def __init__(self, adapter: Adapter, prefix: str, renames: Mapping[str, str]) -> None:
        self.task, self._prefix, self._renames = adapter.task, f"{prefix}.", renames
        self._loras = {self._canonical(path): lora for path, lora in adapter.loras.items()}
        self._saved = {
            self._canonical(f"{path}.{part}"): tensor
            for path, parts in adapter.saved.items()
            for part, tensor in parts.items()
        }
        self._unused = {*self._loras, *self._saved}
        if len(self._unused) < len(adapter.loras) + sum(map(len, adapter.saved.values())):
            raise InvalidParameter("the adapter holds one module under two names")
        self._layers: dict[Value, str] = {}

    @property
    def label_count(self) -> int | None:
        """The number of outputs of the head that the adapter saved, if it saved one."""
        return self._saved_rows(_LAST_LAYERS)

    @property
    def vocab_size(self) -> int | None:
        """The number of tokens in the embeddings that the adapter saved, if it saved them."""
        return self._saved_rows(_TOKEN_TABLES)

    def saved(self, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
        """Return the adapter's own copy of a parameter, or None if it keeps the base's."""
        if (tensor := self._saved.get(self._canonical(name))) is not None:
            _check_shape(f"the adapter's {name}", tensor.shape, shape)
            self._unused.discard(self._canonical(name))
        return tensor

    def lora(self, path: str, inputs: int, outputs: int, is_embedding: bool) -> Lora | None:
        """Return the factors for a linear module or an embedding, or None if it has none."""
        lora = self._loras.get(self._canonical(path))
        if lora is None or lora.is_embedding != is_embedding:
            return None
        shape = len(lora.up), lora.down.shape[1]
        _check_shape(f"the adapter's update of {path}", shape, (outputs, inputs))
        self._unused.discard(self._canonical(path))
        return lora

    def add_layer(self, path: str, weight: Value) -> None:
        """Note that the product with this weight is to gain its module's low-rank term."""
        self._layers[weight] = self._canonical(path)

    def check_all_used(self) -> None:
        """Refuse an adapter of which the graph has left anything out, but an unused pooler."""
        if unused := sorted(name for name in self._unused if not name.startswith("pooler.")):
            shown = ", ".join(map(repr, unused[:_MOST_NAMES]))
            more = f" and {len(unused) - _MOST_NAMES} more" if len(unused) > _MOST_NAMES else ""
            raise UnsupportedParameter(
                f"the adapter cannot be applied whole: this base has no linear layer, embedding or "
                f"parameter for {shown}{more}. Use the base that it was trained on, or merge the "
                "adapter into that, and save the result"
            )

    def origins(self, graph: Graph) -> Origins[Value]:
        """Return where a simplified graph has the layers that were noted."""
        modules: dict[str, ModuleRecord[Value]] = {}
        for path, record in self._layer_records(graph):
            modules.setdefault(path, {"layers": []})["layers"].append(record)
        return Origins(tensors=[], modules=modules, namesakes=[], has_unnamed_layers=False)

    def factors(self, paths: Iterable[str]) -> Adapter:
        """Return an adapter that holds only the factors of these modules."""
        return Adapter({path: self._loras[path] for path in paths}, {}, {}, "", ())

    def _layer_records(self, graph: Graph) -> Iterator[tuple[str, LayerRecord[Value]]]:
        for node in graph.nodes:
            if node.op == "Layer" and (path := self._layers.get(node.origin.given_weights)):
                scale = node.origin.scale
                record = LayerRecord(
                    value=node.output,
                    rank=None,
                    folded_scale=np.ones(1) if scale is None else scale,
                    after=None,
                    has_bias=False,
                    inputs_first=False,
                )
                yield path, record

    def _saved_rows(self, modules: Iterable[str]) -> int | None:
        weights = (self._saved.get(f"{name}.weight") for name in modules)
        return next((len(each) for each in weights if each is not None and each.ndim == 2), None)

    def _canonical(self, path: str) -> str:
        for old, new in self._renames.items():
            path = path.replace(old, new)
        return path.removeprefix(self._prefix)


def dora_scale(lora: Lora, weight: np.ndarray) -> np.ndarray | None:
    """Return what DoRA multiplies each output by, given the base's weight as [output, input]."""
    if lora.magnitude is None:
        return None
    up, squares = np.float64(lora.scaling) * lora.up, np.zeros(len(weight))
    for start in range(0, weight.shape[1], _INPUTS_AT_ONCE):
        part = slice(start, start + _INPUTS_AT_ONCE)
        changed = weight[:, part] + np.einsum("or,ri->oi", up, lora.down[:, part])
        squares += np.square(changed).sum(1)
    with np.errstate(all="ignore"):
        return np.asarray(lora.magnitude / np.sqrt(squares), FLOAT32)


def _check_shape(what: str, given: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if given != wanted:
        raise InvalidParameter(f"{what} has shape {list(given)}, and the base needs {list(wanted)}")
