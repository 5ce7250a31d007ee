"""Serves ONNX Runtime with MLServer, in MLServer's environment: mlserver_peer.py PORT MODEL N

The model runs on the event loop of the main process, and is called over gRPC with raw tensors.
"""

import asyncio
import sys

import onnxruntime
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse


class OnnxModel(MLModel):
    async def load(self) -> bool:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(sys.argv[3])
        self._session = onnxruntime.InferenceSession(sys.argv[2], options)
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        feeds = {each.name: NumpyCodec.decode_input(each) for each in payload.inputs}
        output = NumpyCodec.encode_output("output", self._session.run(None, feeds)[0])
        return InferenceResponse(model_name=self.name, outputs=[output])


if __name__ == "__main__":
    settings = Settings(
        host="127.0.0.1",
        http_port=0,
        grpc_port=int(sys.argv[1]),
        metrics_endpoint=None,
        parallel_workers=0,
        debug=False,
    )

    async def serve() -> None:
        await MLServer(settings).start([ModelSettings(name="net", implementation=OnnxModel)])

    asyncio.run(serve())
