"""The families that take pictures, and the blocks that several of them share."""
