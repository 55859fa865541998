"""A long run of mixed and unruly traffic against `draftgate serve`: python -m benchmarks.soak."""
