"""Our two Triton models, their repository, the launcher, the control channel and a client."""
