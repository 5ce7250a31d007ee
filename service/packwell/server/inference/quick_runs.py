"""Remembers which requests take less time than the way to a thread and back.

`InferenceService` runs their like on the event loop.
"""

from weakref import WeakKeyDictionary

from packwell.errors import TooLarge
from packwell.operators import Budget
from packwell.server.inference.execution import (
    InferenceRequest,
    InferenceResponse,
    operator_options,
)
from packwell.store import Servable

QUICK_NS = 400_000
# A model's cost may depend on its inputs' values. Past these, the request goes to a thread.
_MOST_BYTES, _MOST_MULTIPLY_ADDS, _MOST_LOOP_ITERATIONS = 1 << 24, 1 << 25, 32
_MOST_TEXT_ELEMENTS = 1 << 14
_MOST_FORMS = 64  # for each model


class QuickRuns:
    """Requests are alike if they have the same shapes, outputs and options."""

    def __init__(self, limits: Budget) -> None:
        self.budget = Budget(
            bytes=min(limits.bytes, _MOST_BYTES),
            multiply_adds=min(limits.multiply_adds, _MOST_MULTIPLY_ADDS),
            loop_iterations=min(limits.loop_iterations, _MOST_LOOP_ITERATIONS),
            plans=0,
        )
        self._forms: WeakKeyDictionary[Servable, set[int]] = WeakKeyDictionary()

    def has_any(self, servable: Servable) -> bool:
        return bool(self._forms.get(servable))

    def has(self, servable: Servable, request: InferenceRequest) -> bool:
        return _form(request) in self._forms[servable]

    def check_text(self, response: InferenceResponse) -> None:
        """Raise if these outputs would take too long to write as JSON on the event loop."""
        if sum(array.size for array in response.outputs.values()) > _MOST_TEXT_ELEMENTS:
            raise TooLarge("the outputs are too long for a quick run")

    def note(self, servable: Servable, request: InferenceRequest, ns: int, was_quick: bool) -> None:
        if ns >= QUICK_NS:
            if forms := self._forms.get(servable):
                forms.discard(_form(request))
        # No budget bounds the sorting of classes.
        elif not was_quick and not any(output.classes for output in request.outputs):
            if len(forms := self._forms.setdefault(servable, set())) >= _MOST_FORMS:
                forms.clear()
            forms.add(_form(request))


def _form(request: InferenceRequest) -> int:
    """Return a hash, so that nothing of a request is kept."""
    shapes = [(name, array.shape) for name, array in request.inputs.items()]
    return hash((*shapes, *request.outputs, repr(operator_options(request.parameters))))
