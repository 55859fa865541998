"""Runners over what `draftgate-build` compiled. None serves before it passes its probe."""
