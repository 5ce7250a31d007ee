"""Remembers which requests take less time than the way to a thread and back.

`InferenceService` runs their like on the event loop.
"""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from packwell.operators import Budget
from packwell.server.inference import InferenceRequest, operator_options
from packwell.store import Served

QUICK_NS = 400_000
# A model's cost may depend on its inputs' values. Past this, the request goes to a thread.
_BUDGET = Budget(bytes=1 << 24, multiply_adds=1 << 25, loop_iterations=32)
_MOST_FORMS = 64  # for each model


class QuickRuns:
    """Requests are alike if they have the same shapes, outputs and options."""

    def __init__(self, limits: Budget) -> None:
        self.budget = Budget(
            min(limits.bytes, _BUDGET.bytes),
            min(limits.multiply_adds, _BUDGET.multiply_adds),
            min(limits.loop_iterations, _BUDGET.loop_iterations),
        )
        self._forms: WeakKeyDictionary[Served, set[Hashable]] = WeakKeyDictionary()

    def has_any(self, served: Served) -> bool:
        return bool(self._forms.get(served))

    def has(self, served: Served, request: InferenceRequest) -> bool:
        return _form(request) in self._forms[served]

    def note(self, served: Served, request: InferenceRequest, ns: int, was_quick: bool) -> None:
        if (is_quick := ns < QUICK_NS) and not was_quick:
            if len(forms := self._forms.setdefault(served, set())) >= _MOST_FORMS:
                forms.clear()
            forms.add(_form(request))
        elif not is_quick and (slower := self._forms.get(served)):
            slower.discard(_form(request))


def _form(request: InferenceRequest) -> Hashable:
    shapes = [(name, array.shape) for name, array in request.inputs.items()]
    return *shapes, *request.outputs, repr(operator_options(request.parameters))
