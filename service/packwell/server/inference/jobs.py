"""Defines what waits in the inference queue, with all that it keeps from one turn to the next."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from packwell.operators import Cancellation
from packwell.server.inference.computation import Computation
from packwell.server.inference.metering import CallMeter
from packwell.server.inference.requests import Codec, InferenceRequest
from packwell.server.queues.work_queue import Job, Urgency
from packwell.store import Servable
from packwell.wire.tensors import Layout

ModelName = tuple[str, int | None]
"""A name and a version. Without a version, the default one answers."""


class RunCancellation(Cancellation):
    """Ends a run that several jobs share, once each of theirs is cancelled."""

    def __init__(self, members: Sequence[Cancellation]) -> None:
        super().__init__()
        self._members = members

    def review(self) -> None:
        if all(member.is_cancelled for member in self._members):
            self.cancel()


class InferenceJob(Job):
    """A request to run some `models`, or one operator. Its time is charged to the first of them.

    With `only_operator`, a model's name is not found. `Job` adds the size, the urgency and the
    future for the answer.
    """

    cancellation: Cancellation
    run_cancellation: RunCancellation | None = None
    request: InferenceRequest | None = None
    computation: Computation | None = None
    # When a thread first took it, and when its models were in memory and its inputs ready:
    taken_ns = loaded_ns = decoded_ns = 0
    compute_ns = 0
    """Its shares of its runs' times."""
    executions = 0
    """The runs in which it was its model's first request."""

    def __init__(
        self,
        models: Sequence[ModelName],
        only_operator: bool,
        codec: Codec[object],
        meter: CallMeter,
    ) -> None:
        super().__init__(models[0][0], codec.nbytes)
        self.models = models
        self.only_operator = only_operator
        self.codec = codec
        self.meter = meter
        self.cancellation = Cancellation()
        self.servables: list[Servable] = []
        """The models that it holds now: all, unless the memory budget lacks room for that."""
        self.holds = ExitStack()
        self.results: list[Any] = []
        """Those of the models that it is done with."""

    def add_compute(self, ns: int) -> None:
        """Count a run's time, or its share of one, in equal parts for the models that it holds."""
        self.compute_ns += ns
        self.meter.add_compute([servable.name for servable in self.servables], ns)

    async def read_urgency(self) -> Urgency:
        return await self.codec.urgency()

    def cancel(self) -> None:
        super().cancel()
        if run_cancellation := self.run_cancellation:
            run_cancellation.review()

    def close(self) -> None:
        self.servables, self.computation, self.request = [], None, None
        self.is_resumed = False
        self.holds.close()


class SetupJob(Job):
    """A request to plan an operator for a shape, as it waits in the inference queue."""

    def __init__(
        self, operator: str, inputs: Mapping[str, Layout], parameters: Mapping[str, Any]
    ) -> None:
        # All setups are one tenant, since their times say nothing of an operator's runs.
        super().__init__("")
        self.operator = operator
        self.inputs = inputs
        self.parameters = parameters
