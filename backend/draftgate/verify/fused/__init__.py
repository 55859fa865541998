"""Sampling and verification as OpenAI Triton kernels, for a GPU.

`survey` reads each row of logits once, in tiles, and `settle` joins the tiles into a few numbers for
the row. The rules work on those numbers. Only a draw, or a rule that compares two whole distributions,
goes back to the logits. Every setting is data, so one set of compiled kernels serves any batch.

A `place` is row * slots + slot, and indexes the buffers of a model's `View`.
"""
