"""A small model with the target's tokenizer, run one step for each draft."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftgate.drafters.protocol import Drafter, Followed, Kit, Proposal
from draftgate.runners.launch import Arrays, Launcher, extent, table
from draftgate.runners.pages import Extent, Holding, PagePool
from draftgate.runners.protocol import Batch, Want
from draftgate.runners.timing import Curve, measure_curve, measure_prefill
from draftgate.verify.sampling import Sampler, Scores

# The tokens that a round's first step can read: the last one, and the one before, which the draft
# never saw if the previous round accepted everything.
_LAG = 2
_USUAL_RISK = 0.3


class _Shape(NamedTuple):
    k: int
    steps: int
    extent: Extent | None


class DraftModel(Drafter):
    name = "model"
    has_distribution = needs_draft_model = True
    cache: PagePool

    def __init__(self, kit: Kit) -> None:
        runner = kit.draft
        assert runner is not None
        self._runner, self._prefill_tokens = runner, kit.prefill_tokens
        self.cache = PagePool(runner.capacity, kit.prefix_reuse)
        self.stops_early = runner.device.type == "cpu"  # on a GPU, each look would stall the round
        self._holdings: dict[Followed, Holding] = {}
        self._reusable: dict[Followed, int] = {}  # asked once, since it hashes the whole prompt
        self._steps, self._token_seconds = Curve({1: 0}), 0.0

    def risks(self, sequence: Followed, most: int) -> list[float]:
        return [_USUAL_RISK] * min(most, self._runner.capacity.context - len(sequence.tokens))

    def reserve(self, sequence: Followed) -> bool:
        if sequence not in self._holdings:
            self._holdings[sequence] = Holding(sequence.tokens, sequence.salt)
            self.cache.adopt_prefix(self._holdings[sequence])
        return self.cache.grow(self._holdings[sequence], len(sequence.tokens) + sequence.k)

    def prefill(self, sequences: list[Followed]) -> set[Followed]:
        holdings = [self._holdings[each] for each in sequences]
        if chunks := self.cache.chunks(holdings, self._prefill_tokens, _LAG):
            self._runner.forward(Batch.reading(chunks, self._runner.device), Want.NONE)
            self.cache.filled(chunks)
        return {each for each in sequences if self._holdings[each].unread > _LAG}

    def stage(self, rows: list[Followed | None], graphed: bool) -> tuple[Hashable, Arrays]:
        holdings = [self._holdings[row] if row else Holding([]) for row in rows]
        arrays = {
            "tokens": table([each.tokens[each.computed :] for each in holdings], _LAG),
            "starts": np.array([each.computed for each in holdings]),
            "counts": np.array([each.unread for each in holdings]),
            "pages": table([each.pages for each in holdings]),
            "k": np.array([row.k if row else 0 for row in rows]),
            "bonus": np.array([bool(row and row.needs_draft_bonus) for row in rows]),
        }
        if self.stops_early and not graphed and any(row and row.stakes for row in rows):
            # A good record makes up for low confidence, as under a lenient rule.
            arrays["doubt"] = np.array([min(row.doubt, 1) if row else 0 for row in rows])
            arrays["stakes"] = table(
                [row.stakes if row else [] for row in rows], arrays["k"].max() + 1, np.float32
            )
        widths = [(row.width if graphed else row.k, row.needs_draft_bonus) for row in rows if row]
        k, longest = max(widths)[0], max(len(each.tokens) for each in holdings)
        bounds = extent(self.cache.capacity, arrays["pages"], longest + k) if graphed else None
        return _Shape(k, max(map(sum, widths)), bounds), arrays

    def propose(
        self, shape: Hashable, inputs: dict[str, Tensor], sampler: Sampler, uniforms: Tensor
    ) -> Proposal:
        assert isinstance(shape, _Shape)
        tokens, starts, counts, k = (inputs[name] for name in ("tokens", "starts", "counts", "k"))
        drafts, steps, standing = tokens[:, :0], [], torch.ones(())
        for step in range(shape.steps):
            batch = Batch(tokens, starts, counts, inputs["pages"], shape.extent)
            steps.append(sampler.score(self._runner.forward(batch, Want.LAST).logits, drafts))
            if step == shape.k:
                break
            tokens = steps[-1].draw(uniforms[:, step, None])
            drafts = torch.cat([drafts, tokens], 1)
            if "stakes" in inputs:
                # This slot stays whatever it holds. Only the next one is given up.
                unsure = 1 - steps[-1].soft_probs.amax(-1)[:, 0]
                standing = standing * (1 - inputs["doubt"] * unsure)
                hopeless = (
                    standing * (1 - inputs["doubt"] * _USUAL_RISK) < inputs["stakes"][:, step + 1]
                )
                k = torch.where(hopeless, k.clamp(max=step + 1), k)
            starts, counts = starts + counts, (k + inputs["bonus"] > step + 1).long()
            if "stakes" in inputs and not counts.any():
                break
        # Unless a rule asked for it, the draft's view of the bonus slot is a placeholder.
        steps += steps[-1:] * (drafts.shape[1] + 1 - len(steps))
        return Proposal(drafts, k[:, None], Scores.join(steps))

    def commit(self, sequence: Followed, added: int) -> None:
        length = len(sequence.tokens)
        fed = length - added + sequence.k + sequence.needs_draft_bonus - 1
        self.cache.advance(self._holdings[sequence], min(fed, length - 1))

    def release(self, sequence: Followed) -> None:
        self._reusable.pop(sequence, None)
        if holding := self._holdings.pop(sequence, None):
            self.cache.release(holding)

    def measure(self, launcher: Launcher, max_batch_size: int) -> None:
        sizes = [(1 << power, 1) for power in range(max_batch_size.bit_length())]
        self._steps = measure_curve(launcher, self._runner, Want.LAST, sizes)
        self._token_seconds = measure_prefill(self._runner, self._prefill_tokens)

    def slot_seconds(self, rows: int) -> float:
        return self._steps(rows)

    def prefill_seconds(self, sequence: Followed) -> float:
        if sequence in self._holdings:
            read = self._holdings[sequence].computed
        elif (read := self._reusable.get(sequence, -1)) < 0:
            read = self._reusable[sequence] = self.cache.reusable(sequence.tokens, sequence.salt)
        unread = len(sequence.tokens) - read
        return max(self._steps(1), unread * self._token_seconds) if unread > _LAG else 0
