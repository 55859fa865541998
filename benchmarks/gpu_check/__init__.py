"""The GPU tests and benchmarks. This package needs only the standard library, so any host runs it."""
