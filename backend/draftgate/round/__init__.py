"""One round of speculative decoding, as a program over state that stays on the device.

`executor.py` is the way in. It keeps `state.py` in step with the host, and runs `program.py` either
piece by piece or from one of `graphs.py`'s CUDA graphs. `results.py` reads what comes back.
"""
