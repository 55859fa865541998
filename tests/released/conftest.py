import pytest

from tests.support.reference import draw_by_inversion


@pytest.fixture
def released_draws(monkeypatch):
    """The release's way to draw, which rounding could upset. With it, all else gives the same ids."""
    for module in ("sampling", "verdict"):
        monkeypatch.setattr(f"draftgate.verify.{module}.draw", draw_by_inversion)
