"""Queues plain function calls. A transport does all blocking work but inference this way."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from packwell.server.queues.work_queue import Job, WorkQueue

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class CallJob(Job):
    """A function and the arguments to call it with."""

    def __init__(
        self,
        tenant: str,
        function: Callable[..., object],
        arguments: Sequence[object],
        keywords: Mapping[str, object],
    ) -> None:
        super().__init__(tenant)
        self.function = function
        self.arguments = arguments
        self.keywords = keywords


class CallQueue(WorkQueue[CallJob]):
    """Calls blocking functions on its threads. `after_call` follows each, on the event loop."""

    def __init__(
        self, name: str, threads: int, capacity: int, after_call: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(name, _call, threads, capacity)
        self._after_call = after_call

    async def call(
        self,
        function: Callable[Arguments, Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Return `function(*arguments, **keywords)`. Such calls start in their order of arrival."""
        return await self.call_for("", function, *arguments, **keywords)

    async def call_for(
        self,
        tenant: str,
        function: Callable[Arguments, Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Make a call whose time is charged to `tenant`, so that tenants share the threads."""
        try:
            result: Result = await self.submit(CallJob(tenant, function, arguments, keywords))
            return result
        finally:
            self._after_call()


def _call(job: CallJob) -> Any:
    return job.function(*job.arguments, **job.keywords)
