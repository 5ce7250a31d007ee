"""A codec that holds arrays, so that a test can call a worker with no transport."""

from packwell.server.inference.requests import InferenceRequest
from packwell.server.queues.work_queue import Urgency


class ArrayCodec:
    is_light = True

    def __init__(self, inputs, outputs=(), **parameters):
        self.request = InferenceRequest(inputs, outputs, parameters)
        self.nbytes = sum(array.nbytes for array in inputs.values())

    async def urgency(self):
        return Urgency.of(self.request.parameters)

    def decode(self, registration):
        return self.request

    def encode(self, response):
        return response
