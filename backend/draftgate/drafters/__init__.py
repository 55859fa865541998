"""The ways to draft tokens. `protocol.py` is their interface, and `registry.py` lists them."""
