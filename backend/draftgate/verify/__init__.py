"""The maths of one round. `rejection_sampler.py` is the way in.

The files here are plain torch, and define what is right. `fused/` does the same in a few GPU kernels.

q is the target's distribution and p the draft's, as in SecureSD. Leviathan et al. swap the two.

Shapes are named with: `rows`, the requests in the batch; `slots`, the k draft slots and then the
bonus slot; `vocab`, the tokenizer's real ids. A per-request setting is `[rows, 1]`.
"""
