"""Queues work for a worker's threads, within bounds and fairly, to keep it off the event loop."""
