"""An OpenAI-compatible HTTP front, which talks to Triton over gRPC."""
