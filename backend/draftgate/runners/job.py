"""What every runtime's loader is asked for."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from draftgate.base.fallbacks import Fallbacks
from draftgate.base.options import MAX_DRAFT_TOKENS, ModelOptions
from draftgate.base.progress import Report, silent
from draftgate.model.checkpoint import Checkpoint
from draftgate.model.eagle_checkpoint import EagleCheckpoint
from draftgate.runners.graphs import Capture, CudaCapture, GraphedRunner, Grid
from draftgate.runners.protocol import DRAFT_STEP_WIDTH, Capturable, Runner, Want
from draftgate.runners.relay import Relay


class Runners(NamedTuple):
    draft: Runner | None
    target: Runner
    relay: Relay | None = None  # if the draft is an EAGLE-3 head


@dataclass(frozen=True)
class LoadJob:
    draft: Checkpoint | None
    target: Checkpoint
    options: ModelOptions
    taps: tuple[int, ...] = ()  # the target's layers whose inputs it returns
    most_drafts: int = MAX_DRAFT_TOKENS
    fused_verifier: bool = False  # which needs far less memory than the plain one
    report: Report = silent
    fallbacks: Fallbacks = field(default_factory=Fallbacks)

    def graphed(self, runner: Capturable, want: Want) -> Runner:
        """`want` is LAST for the draft and ALL for the target."""
        if not runner.capturable:
            return runner
        whole_blocks = want is Want.ALL or isinstance(self.draft, EagleCheckpoint)
        width = self.most_drafts + 1 if whole_blocks else DRAFT_STEP_WIDTH
        grid = Grid.of(runner.capacity, self.options.max_batch_size, width)
        self.report("Capturing graphs", 0, 1)
        graphed = GraphedRunner(runner, want, grid, self.capture(runner.device), self.fallbacks)
        self.report("Capturing graphs", 1, 1)
        return graphed

    def capture(self, device: torch.device) -> Capture | None:
        return None if self.options.eager else capture_on(device)


def capture_on(device: torch.device) -> Capture | None:
    return CudaCapture(device) if device.type == "cuda" else None
