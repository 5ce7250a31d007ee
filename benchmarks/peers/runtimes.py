"""Runs whole models on packwell and its peers, each set up in its fastest way for one input.

The peers write into outputs that they already hold, while packwell allocates its outputs, as
`Model.run` always does.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import openvino

import packwell as pw

Feeds = dict[str, np.ndarray]
Run = Callable[[], Sequence[np.ndarray]]

_LAYOUTS = {3: ("NCW", "NWC"), 4: ("NCHW", "NHWC")}


def packwell_run(path: Path, feeds: Feeds, threads: int) -> Run:
    model = pw.Model(path, pool=pw.ThreadPool(threads))
    return lambda: [*model.run(feeds).values()]


def onnxruntime_run(path: Path, feeds: Feeds, threads: int) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options)
    outputs, binding = session.run(None, feeds), session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for port, output in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(port.name, onnxruntime.OrtValue.ortvalue_from_numpy(output))
    return lambda: session.run_with_iobinding(binding) or outputs


def openvino_run(path: Path, feeds: Feeds, threads: int, channels_last: bool = False) -> Run:
    """Compile the model for the one shape that it is timed on, which is its fastest set-up."""
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: array.shape for name, array in feeds.items()})
    if channels_last:
        processor = openvino.preprocess.PrePostProcessor(model)
        for port, side in (
            (model.input(), processor.input()),
            (model.output(), processor.output()),
        ):
            if layouts := _LAYOUTS.get(len(port.shape)):
                side.model().set_layout(openvino.Layout(layouts[0]))
                side.tensor().set_layout(openvino.Layout(layouts[1]))
        model = processor.build()
        feeds = {name: np.moveaxis(array, 1, -1).copy() for name, array in feeds.items()}
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", settings | {"NUM_STREAMS": 1}).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()


CONTENDERS = {"packwell": packwell_run, "ONNX Runtime": onnxruntime_run, "OpenVINO": openvino_run}
WITH_NHWC = CONTENDERS | {"OpenVINO NHWC": partial(openvino_run, channels_last=True)}


def prepare_contenders(path: Path, feeds: Feeds, threads: int) -> dict[str, Run]:
    """Set up each of `CONTENDERS` and run it once. OpenVINO is left out if it refuses the file."""
    runs = {}
    for label, create in CONTENDERS.items():
        try:
            run = create(path, feeds, threads)
            run()
        except RuntimeError:
            if label != "OpenVINO":
                raise
        else:
            runs[label] = run
    return runs
