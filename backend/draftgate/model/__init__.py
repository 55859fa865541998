"""Reads checkpoints, and defines the networks and kernels that run them over a paged KV cache."""
