"""Adapts a draft whose vocabulary is smaller than the target's, as when a fine-tune has added tokens."""

from dataclasses import replace

from torch.nn.functional import pad

from draftgate.model.linear import MISSING_LOGIT
from draftgate.runners.protocol import Batch, Output, ReturnLogits, Runner


class WidenedRunner:
    """Gives the ids that the draft lacks a very low logit, and feeds them in as its last id."""

    mixes_prefill = False

    def __init__(self, runner: Runner, known: int, vocab_size: int) -> None:
        self.device, self.capacity = runner.device, runner.capacity
        self.capturable, self.bytes_read = runner.capturable, runner.bytes_read
        self._runner, self._known, self._vocab_size = runner, known, vocab_size

    def forward(self, batch: Batch, want: ReturnLogits) -> Output:
        readable = replace(batch, tokens=batch.tokens.clamp(max=self._known - 1))
        logits = self._runner.forward(readable, want).logits
        return Output(pad(logits, (0, self._vocab_size - logits.shape[2]), value=MISSING_LOGIT))
