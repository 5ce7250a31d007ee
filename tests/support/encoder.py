"""A small text classifier, named as PyTorch's exporters name theirs, and LoRA adapters for it."""

import json
import tempfile
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

import numpy as np
import safetensors.numpy

from tests.graph.models import Net, noise, reference

FEEDS = {
    "ids": np.arange(3 * 21).reshape(3, 21) * 7 % 500,
    "mask": np.int64(np.arange(21) < [[21], [9], [1]]),
}
QUERY_AND_VALUE = [f"layer.{n}.{part}" for n in range(2) for part in ("query", "value")]


@dataclass(frozen=True)
class Encoder:
    """`tensors` replace its own, by their names in PyTorch. `head` seeds the classifier."""

    style: str = "legacy"  # or "dynamo"
    head: int = 0
    width: int = 40
    tensors: dict = field(default_factory=dict)

    def tensor(self, name):
        module, _, part = name.rpartition(".")
        kind, width = module.rpartition(".")[2], self.width
        outputs = {"up": 70, "classifier": 3, "words": 500}.get(kind, width)
        shape = (
            (outputs, 70 if kind == "down" else width)
            if part == "weight" and kind != "norm"
            else (outputs,)
        )
        seed = sum(name.encode()) + 1000 * self.head * (kind == "classifier")
        return self.tensors.get(name, noise(*shape, seed=seed) / (6 if len(shape) == 2 else 1))

    @property
    def content(self):
        net, width = Net(20), self.width
        ids, mask = net.input(FEEDS["ids"], "ids"), net.input(FEEDS["mask"], "mask")
        named = 0

        def within(module, made):
            """Give the nodes since the last call to a module."""
            nonlocal named
            scopes = ["model", *filter(None, module.replace("layer.", "layer:").split("."))]
            scopes = [scope.replace(":", ".") for scope in scopes]
            for node in net.nodes[named:]:
                if self.style == "legacy":
                    node.name = "/".join(["", *scopes, f"{node.op_type}_{node.name}"])
                else:
                    paths = ["", *accumulate(scopes, "{}.{}".format), node.name]
                    node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(paths))
            named = len(net.nodes)
            return made

        def linear(module, x):
            weight, bias = (self.tensor(f"{module}.{part}") for part in ("weight", "bias"))
            within("", x)
            return within(module, net.Add(net.MatMul(x, weight.T), bias))

        def norm(module, x):
            gain, bias = (self.tensor(f"{module}.{part}") for part in ("weight", "bias"))
            return within(module, net.LayerNormalization(within("", x), gain, bias))

        def heads(x, order):
            return net.Transpose(net.Reshape(x, [0, 0, 2, -1]), perm=order)

        x = net.Tanh(within("words", net.Gather(self.tensor("words.weight"), ids)))
        hidden = net.Mul(net.Sub(1.0, net.Cast(net.Unsqueeze(mask, [1, 2]), to=1)), -3.4e38)
        for layer in ("layer.0", "layer.1"):
            q, k, v = (linear(f"{layer}.{part}", x) for part in ("query", "key", "value"))
            scores = net.MatMul(heads(net.Mul(q, 0.2), [0, 2, 1, 3]), heads(k, [0, 2, 3, 1]))
            mixed = net.MatMul(net.Softmax(net.Add(scores, hidden)), heads(v, [0, 2, 1, 3]))
            merged = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, width])
            x = norm(f"{layer}.norm", net.Add(linear(f"{layer}.output", merged), x))
            fed = linear(f"{layer}.down", net.Gelu(linear(f"{layer}.up", x)))
            x = net.Add(net.Mul(fed, noise(width)), x)  # a scale that is folded into the layer
        first = within("", net.Gather(x, 0, axis=1))
        weight, bias = (self.tensor(f"classifier.{part}") for part in ("weight", "bias"))
        # An exporter drops a bias of zeros.
        within("classifier", net.Gemm(first, weight, *[bias] * int(bias.any()), transB=1))
        net.nodes[-1].output[0] = "logits"
        model = net.proto("logits")
        model.graph.output[0].type.tensor_type.elem_type = 1
        return model.SerializeToString()

    @property
    def quantized(self):
        from onnxruntime.quantization import quantize_dynamic

        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "plain").write_bytes(self.content)
            quantize_dynamic(Path(folder, "plain"), Path(folder, "int8"), reduce_range=True)
            return Path(folder, "int8").read_bytes()

    @property
    def logits(self):
        """For `FEEDS`, from ONNX Runtime."""
        return reference(self.content, FEEDS)["logits"]

    def adapter(self, folder, seed=1, modules=QUERY_AND_VALUE, saved=("classifier",), **options):
        """Save an adapter as PEFT does. Return this model with the adapter merged into it."""
        config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "bias": "none"} | options
        config.setdefault("base_model_name_or_path", "someone/encoder")
        tensors, merged = {}, dict(self.tensors)
        for module in saved:
            for name in (f"{module}.weight", f"{module}.bias")[: 1 + (module != "words")]:
                old = self.tensor(name)
                tensors[name] = merged[name] = old + noise(*old.shape, seed=seed) / 6
        for number, module in enumerate(modules):
            weight = merged.get(f"{module}.weight", self.tensor(f"{module}.weight"))
            rank, alpha = (
                config.get(patterns, {}).get(module.rpartition(".")[2], config[name])
                for name, patterns in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"))
            )
            down = noise(rank, weight.shape[1], seed=100 * seed + number) / 8
            up = noise(len(weight), rank, seed=100 * seed + number) / 8
            tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            scaling = alpha / (rank**0.5 if config.get("use_rslora") else rank)
            merged[f"{module}.weight"] = weight + np.float32(scaling) * up @ down
        save_adapter(folder, config, tensors)
        return replace(self, tensors=merged)


def save_adapter(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    keyed = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(keyed, folder / "adapter_model.safetensors")


def edit_adapter(folder, change):
    """`change(config, tensors)` edits both in place."""
    config = json.loads((folder / "adapter_config.json").read_text())
    keyed = safetensors.numpy.load_file(folder / "adapter_model.safetensors")
    change(
        config, tensors := {key.removeprefix("base_model.model."): x for key, x in keyed.items()}
    )
    save_adapter(folder, config, tensors)


def assert_logits(outputs, expected, tolerance=1e-4):
    assert abs(outputs["logits"] - expected).max() <= tolerance * np.ptp(expected)
