"""The OpenAI-compatible HTTP port, which talks to Triton over gRPC."""
