"""The maths of one round, as pure tensor functions.

Nothing here reads a value back to the host, so all of it can be captured in a CUDA graph.

Shapes are named with: `rows`, the requests in the batch; `slots`, the k draft slots and then the
bonus slot; `vocab`, the tokenizer's real ids. A per-request setting is `[rows, 1]`.
"""
