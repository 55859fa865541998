"""The ports that `serve` exposes. Each checks a request before Triton parses it."""
