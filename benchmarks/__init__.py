"""Speed and memory beside other runtimes, as ratios taken in one run."""
