"""The tuned path on an x86-64 processor: our own kernels, on exact or int8 weights."""
