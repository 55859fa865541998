"""The fast path on x86-64 processors: our own C++ kernels, on exact or int8 weights."""
