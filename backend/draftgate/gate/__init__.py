"""The gate: the public ports of `serve`, which check each request before Triton parses it."""
