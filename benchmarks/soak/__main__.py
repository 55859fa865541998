"""Flags that are not named here go to `draftgate serve`."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.soak.run import soak
from draftgate.base.commands import progress

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--requests", type=int, default=10_000)
parser.add_argument("--seed", type=int, default=0)
arguments, flags = parser.parse_known_args()
folder = Path(tempfile.mkdtemp(prefix="draftgate-soak-"))
with progress() as report:
    outcome = soak(folder, arguments.requests, arguments.seed, flags, report)

print("| Requests | MiB | Threads | Descriptors |\n|---|---|---|---|")
for each in outcome.usage:
    print(f"| {each.requests} | {each.mebibytes:.0f} | {each.threads} | {each.descriptors} |")
print(f"\nEndings: {dict(outcome.endings)}")
print(f"{outcome.preemptions} preemptions and {outcome.reloads} reloads. The logs are in {folder}.")
if waits := outcome.flood.rounds_waited:
    print(
        f"Under another key's flood, a short request waited {outcome.flood.median_wait:.1f} rounds "
        f"at the median, and {max(waits):.1f} at most."
    )
print(f"The idle server stopped in {outcome.seconds_to_stop:.1f} s.")
print(*outcome.faults or ["Every request had exactly one ending."], sep="\n")
sys.exit(bool(outcome.faults))
