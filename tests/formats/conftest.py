from tests.support.poison import poisoned_memory

__all__ = ["poisoned_memory"]
