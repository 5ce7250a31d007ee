"""The bounded, fair queues in front of a worker's threads, which keep work off the event loop."""
