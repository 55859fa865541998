"""EAGLE-3: a head of one layer that drafts from the target's hidden states.

`checkpoint.py` reads its files, and `network.py` is the layer. `states.py` carries the target's
states to it, and `drafter.py` runs it in a round.
"""
