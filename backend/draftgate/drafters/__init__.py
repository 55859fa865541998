"""The ways to guess what the target will say. `protocol.py` is the seam, and `registry.py` lists them."""
