"""Remembers which requests take less time than the way to a thread and back.

`InferenceService` runs a request on the event loop if one with the same key was that quick.
"""

from weakref import WeakKeyDictionary

from packwell.errors import TooLarge
from packwell.operators import Budget
from packwell.server.inference.requests import InferenceRequest, InferenceResponse, operator_options
from packwell.store import Servable

QUICK_NS = 400_000
# A model's cost may depend on its inputs' values. Past these limits, the request goes to a thread.
_MOST_BYTES = 1 << 24
_MOST_MULTIPLY_ADDS = 1 << 25
_MOST_LOOP_ITERATIONS = 32
_MOST_TEXT_ELEMENTS = 1 << 14
_MOST_KEYS = 64  # for each model


class QuickRuns:
    """Keeps the keys of each model's quick requests, and the `budget` of a run on the event loop.

    Two requests have the same key if they have the same shapes, outputs and options.
    """

    def __init__(self, limits: Budget) -> None:
        self.budget = Budget(
            bytes=min(limits.bytes, _MOST_BYTES),
            multiply_adds=min(limits.multiply_adds, _MOST_MULTIPLY_ADDS),
            loop_iterations=min(limits.loop_iterations, _MOST_LOOP_ITERATIONS),
            plans=0,
        )
        self._keys: WeakKeyDictionary[Servable, set[int]] = WeakKeyDictionary()

    def has_any(self, servable: Servable) -> bool:
        """Return whether any request to this model or operator is known to be quick."""
        return bool(self._keys.get(servable))

    def is_quick(self, servable: Servable, request: InferenceRequest) -> bool:
        """Return whether a request with this one's key was quick. Ask `has_any` first."""
        return _key(request) in self._keys[servable]

    def check_text(self, response: InferenceResponse) -> None:
        """Raise if these outputs would take too long to write as JSON on the event loop."""
        if sum(array.size for array in response.outputs.values()) > _MOST_TEXT_ELEMENTS:
            raise TooLarge("the outputs are too long for a quick run")

    def record(
        self, servable: Servable, request: InferenceRequest, ns: int, was_on_loop: bool
    ) -> None:
        """Remember a request's key if its run took under `QUICK_NS`, and otherwise forget it."""
        if ns >= QUICK_NS:
            if keys := self._keys.get(servable):
                keys.discard(_key(request))
        # No budget bounds the sorting of classes.
        elif not was_on_loop and not any(output.classes for output in request.outputs):
            keys = self._keys.setdefault(servable, set())
            if len(keys) >= _MOST_KEYS:
                keys.clear()
            keys.add(_key(request))


def _key(request: InferenceRequest) -> int:
    """Return the key as a hash, so that nothing of the request is kept."""
    shapes = [(name, array.shape) for name, array in request.inputs.items()]
    return hash((*shapes, *request.outputs, repr(operator_options(request.parameters))))
