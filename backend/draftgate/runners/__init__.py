"""What executes a model. The engine sees only `protocol.Runner`."""
