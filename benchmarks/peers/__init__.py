"""One layer in each peer runtime, ready to be timed: set up, with its buffers allocated."""
