"""Everything that knows Triton: its models, their repository, the launcher and a client."""
