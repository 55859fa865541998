"""Runners execute a model's forward passes. The engine knows only `protocol.Runner`."""
