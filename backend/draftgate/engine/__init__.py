"""Continuous batching of speculative rounds over two runners. `core.Engine` is the way in."""
