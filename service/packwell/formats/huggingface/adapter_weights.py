"""Gives an adapter's tensors to one of packwell's own graphs, by their modules' exact names.

What it adds to the linear layers are terms, which a run takes as arguments. Only the tensors that
it has for itself, such as its head's, are a part of the graph.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.peft.adapter import Adapter, Lora
from packwell.formats.peft.terms import TermSource, dora_scale, factors
from packwell.graph.ir import FLOAT32
from packwell.graph.origins import LinearRecord
from packwell_kernels.gemm.adapter_table import TermShape

ReadBase = Callable[[str, tuple[int, ...]], np.ndarray]
"""Takes the name and the shape of one of the base's tensors, and gives it in f32."""

# The last layer of each family's head, whose outputs are the labels.
_LAST_LAYERS = ("classifier.out_proj", "classifier.1", "classifier", "score")
_TOKEN_TABLES = ("embeddings.word_embeddings", "embeddings.tok_embeddings", "embed_tokens")
_MOST_NAMES = 12  # in a message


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
        count = len(adapter.loras) + sum(map(len, adapter.saved.values()))
        if len({*self._loras, *self._saved}) < count:
            raise InvalidParameter("the adapter holds one module under two names")
        self._embeddings = {path: lora for path, lora in self._loras.items() if lora.is_embedding}
        self._used: set[str] = set()

    @property
    def label_count(self) -> int | None:
        """The number of outputs of the head that the adapter saved, if it saved one."""
        return self._saved_rows(_LAST_LAYERS)

    @property
    def vocab_size(self) -> int | None:
        """The number of tokens in the embeddings that the adapter saved, if it saved them."""
        return self._saved_rows(_TOKEN_TABLES)

    @property
    def structure(self) -> object:
        """Equal for adapters whose graphs differ only in the values of their own tensors."""
        embeddings = [
            (path, lora.down.shape, lora.up.shape, lora.magnitude is None)
            for path, lora in self._embeddings.items()
        ]
        return embeddings, [(name, tensor.shape) for name, tensor in self._saved.items()]

    def saves(self, name: str, shape: tuple[int, ...]) -> bool:
        """Return whether the adapter has saved a parameter, which must then have this shape."""
        if (tensor := self._saved.get(self._canonical(name))) is not None:
            _check_shape(f"the adapter's {name}", tensor.shape, shape)
            self._used.add(self._canonical(name))
        return tensor is not None

    def embedding_lora(self, path: str, rows: int, width: int) -> Lora | None:
        """Return the factors for an embedding, or None if it has none."""
        if lora := self._embeddings.get(self._canonical(path)):
            _check_update(path, lora, rows, width)
            self._used.add(self._canonical(path))
        return lora

    def check_own_tensors_used(self) -> None:
        """Refuse an adapter of whose saved tensors and embeddings the graph has left any out."""
        _refuse_unused({*self._saved, *self._embeddings} - self._used)

    def own_tensor(self, name: str, read_base: ReadBase) -> np.ndarray:
        """Return a saved tensor, or an embedding's `lora_down`, `lora_up` or `dora_scale`."""
        path, _, part = name.rpartition(".")
        if (lora := self._embeddings.get(self._canonical(path))) is None or part == "weight":
            return self._saved[self._canonical(name)]
        if part == "lora_down":
            return np.ascontiguousarray(lora.down.T)
        if part == "lora_up":
            return np.asarray(lora.scaling * lora.up, FLOAT32)
        shape = lora.down.shape[1], len(lora.up)
        return dora_scale(lora, self._current(f"{path}.weight", shape, read_base).T)

    def terms(self, linears: Sequence[LinearRecord], read_base: ReadBase) -> Iterator[TermSource]:
        """Yield the term for each of a graph's slots that it changes. Nothing is read yet."""
        paths = {self._canonical(record["path"]) for record in linears}
        _refuse_unused(self._loras.keys() - self._embeddings.keys() - paths)
        for slot, record in enumerate(linears):
            path, inputs, outputs = (
                self._canonical(record["path"]),
                record["inputs"],
                record["outputs"],
            )
            if lora := self._loras.get(path):
                _check_update(record["path"], lora, inputs, outputs)
            # The base's bias is packed with its weight, so a trained one is a shift.
            shifts = f"{path}.bias" in self._saved and f"{path}.weight" not in self._saved
            is_affine = shifts or (lora is not None and lora.magnitude is not None)
            if lora or is_affine:
                shape = TermShape(len(lora.down) if lora else 0, inputs, outputs, is_affine)
                yield TermSource(slot, shape, partial(self._term, record, shape, read_base))

    def _term(
        self, record: LinearRecord, shape: TermShape, read_base: ReadBase
    ) -> list[np.ndarray]:
        """Compute a term's arrays. The layer's sums have the packed bias and the folded scale."""
        path, folded, (_, inputs, outputs, is_affine, _) = (
            record["path"],
            record["folded_scale"],
            shape,
        )
        lora, scale = self._loras.get(self._canonical(path)), np.ones(outputs, FLOAT32)
        if lora and lora.magnitude is not None:
            scale = dora_scale(lora, self._current(f"{path}.weight", (outputs, inputs), read_base))
        no_factors = [np.empty((0, inputs), FLOAT32), np.empty((0, outputs), FLOAT32)]
        arrays = factors(lora, folded * scale) if lora else no_factors
        if not is_affine:
            return arrays
        shift = np.zeros(outputs)
        if record["has_bias"]:
            wanted = packed = self._current(f"{path}.bias", (outputs,), read_base)
            if self._canonical(f"{path}.weight") not in self._saved:
                packed = read_base(f"{path}.bias", (outputs,))
            shift = folded * (wanted - np.float64(scale) * packed)
        return [*arrays, np.array([scale, shift], FLOAT32)]

    def _current(self, name: str, shape: tuple[int, ...], read_base: ReadBase) -> np.ndarray:
        saved = self._saved.get(self._canonical(name))
        return read_base(name, shape) if saved is None else saved

    def _saved_rows(self, modules: Iterable[str]) -> int | None:
        weights = (self._saved.get(f"{name}.weight") for name in modules)
        return next((len(each) for each in weights if each is not None and each.ndim == 2), None)

    def _canonical(self, path: str) -> str:
        for old, new in self._renames.items():
            path = path.replace(old, new)
        return path.removeprefix(self._prefix)


def _refuse_unused(names: Iterable[str]) -> None:
    """Refuse an adapter if the graph lacks any of these, unless they are an unused pooler's."""
    if unused := sorted(name for name in names if not name.startswith("pooler.")):
        shown = ", ".join(map(repr, unused[:_MOST_NAMES]))
        more = f" and {len(unused) - _MOST_NAMES} more" if len(unused) > _MOST_NAMES else ""
        raise UnsupportedParameter(
            f"the adapter cannot be applied whole: this base has no linear layer, embedding or "
            f"parameter for {shown}{more}. Use the base that it was trained on, or merge the "
            "adapter into that, and save the result"
        )


def _check_update(path: str, lora: Lora, inputs: int, outputs: int) -> None:
    shape = len(lora.up), lora.down.shape[1]
    _check_shape(f"the adapter's update of {path}", shape, (outputs, inputs))


def _check_shape(what: str, given: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if given != wanted:
        raise InvalidParameter(f"{what} has shape {list(given)}, and the base needs {list(wanted)}")
