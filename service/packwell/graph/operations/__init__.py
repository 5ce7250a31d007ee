"""What the IR's operations and their attributes mean, for importers, passes and lowering."""
