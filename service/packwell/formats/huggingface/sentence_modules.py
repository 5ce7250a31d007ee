"""Writes the modules with which sentence-transformers makes one vector of a text's tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from pydantic import model_validator

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.huggingface.config import Config, Size
from packwell.formats.huggingface.folder import Folder
from packwell.formats.huggingface.network import Network
from packwell.formats.huggingface.tensors import Tensors
from packwell.formats.huggingface.tokens import Tokens
from packwell.graph.ir import INT64, Value
from packwell.wire.documents import brief

MODULES = "modules.json"

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
# Older files have a flag for each mode, and these are concatenated in this order.
_MODE_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_DENSE_ACTIVATIONS = {
    "torch.nn.modules.linear.Identity": None,
    "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.Sigmoid": "sigmoid",
    "torch.nn.modules.activation.Tanh": "tanh",
}
_LEAST_COUNT, _LEAST_NORM = 1e-9, 1e-12  # The library divides by no less.


class Module(NamedTuple):
    """One module of a folder: the name of its class, and the subfolder of its files."""

    kind: str
    path: str


class Pooling(Config):
    """Makes a vector of each sequence's tokens, in one way or in several side by side."""

    pooling_mode: Mode | tuple[Mode, ...] = "mean"
    include_prompt: bool = True

    @model_validator(mode="before")
    @classmethod
    def _read_flags(cls, settings: dict[str, Any]) -> dict[str, Any]:
        flagged = [mode for flag, mode in _MODE_FLAGS.items() if settings.get(flag)]
        return {"pooling_mode": flagged or "mean"} | settings

    @property
    def modes(self) -> tuple[Mode, ...]:
        return (self.pooling_mode,) if isinstance(self.pooling_mode, str) else self.pooling_mode

    def apply(self, net: Network, tokens: Tokens, x: Value) -> Value:
        """Pool the encoder's output."""
        starts = tokens.starts
        if not self.include_prompt:
            starts = net.compute(["add", starts, net.input("prompt_tokens", INT64, (-1,))], INT64)
        has_tokens = net.compute(["less", starts, tokens.ends], INT64)
        count = net.node("Unsqueeze", net.compute(["sub", tokens.ends, starts]), [1])

        def weighted_mean() -> Value:
            numbers = net.compute(["add", tokens.position_ids, 1])
            weights = net.node("Unsqueeze", numbers, [1])
            total = tokens.reduced("add", net.compute(["mul", x, weights]), starts)
            divisor = tokens.reduced("add", weights, starts)
            return net.compute(["div", total, ["max", divisor, _LEAST_COUNT]])

        def pooled(mode: Mode) -> Value:
            match mode:
                case "cls":
                    first = net.compute(["where", has_tokens, starts, tokens.starts], INT64)
                    return tokens.rows(x, first)
                case "lasttoken":
                    return net.compute(["where", count, tokens.last(x), 0])
                case "max":
                    return tokens.reduced("max", x, starts)
                case "weightedmean":
                    return weighted_mean()
            divisor: list[Any] = ["max", count, _LEAST_COUNT]
            if mode == "mean_sqrt_len_tokens":
                divisor = ["sqrt", divisor]
            return net.compute(["div", tokens.reduced("add", x, starts), divisor])

        vectors = list(map(pooled, self.modes))
        return vectors[0] if len(vectors) == 1 else net.node("Concat", *vectors, axis=1)


class _OnEmbedding(Config):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class Dense(_OnEmbedding):
    """A linear layer after the pooling, with its activation."""

    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False

    def apply(self, net: Network, x: Value) -> Value:
        if self.activation_function not in _DENSE_ACTIVATIONS:
            raise UnsupportedParameter(
                f"a Dense module has the activation_function {brief(self.activation_function)}: "
                f"it must be one of {', '.join(_DENSE_ACTIVATIONS)}"
            )
        sizes = self.in_features, self.out_features
        y = net.linear("linear", x, *sizes, self.bias)
        if activation := _DENSE_ACTIVATIONS[self.activation_function]:
            y = net.activation(activation, y)
        if not self.use_residual:
            return y
        is_square = self.in_features == self.out_features
        return net.add(y, x if is_square else net.linear("residual", x, *sizes, bias=False))


def read_modules(folder: Folder) -> list[Module]:
    """Return the modules that follow the encoder. A folder without `modules.json` has none."""
    if not folder.has(MODULES):
        return []
    listed = folder.json(MODULES)
    try:
        types, paths = ([entry[key] + "" for entry in listed] for key in ("type", "path"))
    except (KeyError, TypeError) as error:
        raise InvalidParameter(f"{MODULES} must list each module's type and path") from error
    if custom := [name for name in types if not name.startswith("sentence_transformers.")]:
        raise UnsupportedParameter(
            f"{MODULES} names {brief(custom[0])}, and packwell runs no model's own code"
        )
    modules = [
        Module(name.rpartition(".")[2], path) for name, path in zip(types, paths, strict=True)
    ]
    if modules[:1] != [Module("Transformer", "")]:
        raise UnsupportedParameter(
            f"{MODULES} must start with a Transformer whose files lie beside it: "
            "if they lie in a subfolder, load it with sentence-transformers and save it again"
        )
    return modules[1:]


def read_pooling(folder: Folder, module: Module) -> Pooling:
    """Read the module that follows the encoder, which must pool its tokens."""
    if module.kind != "Pooling":
        raise UnsupportedParameter(f"{MODULES} has {brief(module.kind)} where Pooling must be")
    file = f"{module.path}/config.json"
    folder.map(file)  # Without this file, the mode would be a guess.
    return Pooling.read(folder.settings(file), file)


def apply_modules(net: Network, folder: Folder, modules: Sequence[Module], x: Value) -> Value:
    """Apply the modules that follow the pooling."""
    for kind, path in modules:
        file = f"{path}/config.json"
        if kind == "Dense":
            own = replace(net, tensors=Tensors(folder, path), adapter=None, is_adaptable=False)
            x = Dense.read(folder.settings(file), file).apply(own, x)
        elif kind == "Normalize":
            _OnEmbedding.read(folder.settings(file), file)
            squares = net.node("Reduce", net.compute(["mul", x, x]), [1], function="add")
            x = net.compute(["div", x, ["max", ["sqrt", squares], _LEAST_NORM]])
        elif kind != "Dropout":
            raise UnsupportedParameter(
                f"{MODULES} has {brief(kind)}: only Dense and Normalize may follow Pooling"
            )
    return x
