"""Serve the three upsampling layers of a Piper voice, and check them against ONNX Runtime.

    pip install onnxruntime huggingface-hub
    packwell serve &
    python docs/examples/piper_upsampling.py

Two tenants register each layer, so a new server shows 3 misses and 3 hits. The voice is
en_US-ljspeech-medium from rhasspy/piper-voices (MIT), a download of 64 MB.
"""

import argparse
import os

import numpy as np
import onnx
from onnx import helper, numpy_helper

import packwell as pw

TENANTS = ("alice", "bob")
TOLERANCE = 1e-4  # of the output's range
# Phoneme ids between the voice's start mark (1) and end mark (2), each followed by its pad (0).
PHONEMES = [1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]


def download_voice():
    from huggingface_hub import hf_hub_download

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return hf_hub_download("rhasspy/piper-voices", name)


def speak(voice, layers):
    """What goes into and comes out of each layer while ONNX Runtime runs the whole voice."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read on import.
    import onnxruntime

    names = [name for layer in layers for name in (layer.input[0], layer.output[0])]
    voice.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    inputs = {
        "input": np.array([PHONEMES], np.int64),
        "input_lengths": np.array([len(PHONEMES)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),  # no noise, usual speed
    }
    values = onnxruntime.InferenceSession(voice.SerializeToString()).run(names, inputs)
    return dict(zip(names, values, strict=True))


def as_image(signal):
    """[batch, channels, time] as NHWC: a 1-D signal is an image of height 1."""
    return signal.transpose(0, 2, 1)[:, np.newaxis]


def register(client, name, layer, constants):
    weights, bias = (numpy_helper.to_array(constants[tensor]) for tensor in layer.input[1:])
    attributes = {a.name: helper.get_attribute_value(a) for a in layer.attribute}
    left, right = attributes["pads"]
    return client.create_operator(
        name,
        "deconvolution2d",
        weights.transpose(1, 2, 0)[:, np.newaxis],  # [in, out, width] to [out, 1, width, in]
        bias,
        stride=(1, *attributes["strides"]),
        padding=(0, right, 0, left),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    parser.add_argument("--voice", help="the voice's ONNX file; by default it is downloaded")
    arguments = parser.parse_args()

    voice = onnx.load(arguments.voice or download_voice())
    layers = [node for node in voice.graph.node if node.op_type == "ConvTranspose"]
    constants = {tensor.name: tensor for tensor in voice.graph.initializer}
    signals = speak(voice, layers)

    with pw.Client(arguments.url) as client:
        for number, layer in enumerate(layers):
            x, expected = as_image(signals[layer.input[0]]), as_image(signals[layer.output[0]])
            for tenant in TENANTS:
                name = f"{tenant}.ups.{number}"
                hit = register(client, name, layer, constants)["cache"]["hit"]
                path = client.setup(name, x.shape)["path"]
                error = np.abs(client.run(name, x) - expected).max() / np.ptp(expected)
                print(
                    f"{name:<12} {'hit' if hit else 'miss':<5} {path}  "
                    f"{x.shape} -> {expected.shape}  error {error:.1e}"
                )
                if not error <= TOLERANCE:
                    raise SystemExit(f"{name} differs from ONNX Runtime")
        cache = client.cache()
    print(f"{cache['misses']} misses, {cache['hits']} hits, {cache['bytes_saved']} bytes saved")


if __name__ == "__main__":
    main()
