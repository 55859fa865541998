"""The GPU tests and benchmarks. Only the standard library is imported here, so any host starts it."""
