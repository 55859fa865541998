"""Runners for the engines that `draftgate-build` compiles. Each must pass the probe before it serves."""
