"""Sampling and verification as OpenAI Triton kernels, for a GPU.

`tile_statistics` reads each row of logits once, in tiles, and `merge_statistics` joins the tiles into
a few numbers for the row. The rules work on those numbers. Only a draw, or a rule that compares two
whole distributions, goes back to the logits. Every setting is data, so the kernels serve any batch.

A `place` is row * slots + slot, and indexes the buffers of a model's `View`.
"""
