"""Decides whether a request is served, and with which settings: keys, the policy, limits and quotas.

`request.py` is the way in. The ports and both Triton models use this package, as the engine does.
"""
