"""The releases' files, and what it means for something in them to be lost."""

import json
import math
from pathlib import Path

RELEASE = Path(__file__).with_name("0.1.0")  # a file of each format that it had
LATEST = Path(__file__).with_name("0.2.0")  # the formats that grew since, and what programs see

# Another processor rounds float32 differently.
COMPUTED = 1e-4


def snapshot(name, release=RELEASE):
    return json.loads((release / "snapshots" / f"{name}.json").read_text())


def losses(released, today, tolerance=0, place=""):
    """Each value of `released` that `today` lacks or has changed. New keys are no loss."""
    if isinstance(released, dict) and isinstance(today, dict):
        return [
            loss
            for key, value in released.items()
            for loss in (
                losses(value, today[key], tolerance, f"{place}/{key}")
                if key in today
                else [f"{place}/{key} is gone"]
            )
        ]
    if isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        return [
            loss
            for index, pair in enumerate(zip(released, today, strict=True))
            for loss in losses(*pair, tolerance, f"{place}/{index}")
        ]
    if isinstance(released, float) and isinstance(today, int | float):
        same = math.isclose(released, today, rel_tol=tolerance, abs_tol=tolerance)
    else:
        same = released == today
    return [] if same else [f"{place} was {released!r:.200} and is {today!r:.200}"]


def assert_kept(released, today, tolerance=0):
    assert released, "there is nothing to compare"
    lost = losses(released, json.loads(json.dumps(today)), tolerance)
    assert not lost, "\n".join(lost)
