"""The families that take texts, and the blocks that several of them share."""
