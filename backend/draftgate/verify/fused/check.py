"""One round through both referees, at start-up. It also compiles every kernel that serving needs."""

from itertools import cycle, product

import numpy as np
import torch
from torch import Tensor

from draftgate.base.errors import SetupError
from draftgate.text.bitmask import Bitmask, bitmask_of
from draftgate.text.constraint import Constraint
from draftgate.verify.brief import RULE_NUMBERS, Brief, House, Row, Settings
from draftgate.verify.fused.fields import FUSED_RULES
from draftgate.verify.fused.referee import FusedReferee
from draftgate.verify.referee import BY_SLOT, MakeReferee, PlainReferee
from draftgate.verify.rules import RULES

_SLOTS = 3
_CONTENDERS = 12  # tokens that stand out, so that every rule both accepts and rejects
# Temperature, top-k, top-p, and whether penalties and a ban apply. Top-k comes with masks.
_SAMPLING = ((0.0, 0, 1.0, False), (0.9, 0, 1.0, False), (0.6, 5, 0.95, False), (1.2, 0, 0.8, True))
_LOG_PROB_TOLERANCE = 1e-3


@torch.inference_mode()
def check_fused(
    vocab_size: int, head_rows: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> None:
    """Raises unless the two agree. `head_rows` are the draft's and the target's."""
    if unknown := RULES.keys() - FUSED_RULES:
        raise SetupError(f"the verifier {min(unknown)} has no kernel")
    found, expected = (
        sample_round(referee, vocab_size, head_rows, dtype, device).cpu()
        for referee in (FusedReferee, PlainReferee)
    )
    emitted = (expected[:, :_SLOTS] >= 0).repeat(1, len(BY_SLOT))
    emitted[:, :_SLOTS] = True
    gaps = (found - expected)[:, :-2].where(emitted, 0).abs()
    if not (gaps.max() < _LOG_PROB_TOLERANCE and torch.equal(found[:, -2:], expected[:, -2:])):
        raise SetupError("its verdicts differ from plain torch's on this device")


def sample_round(
    make: MakeReferee,
    vocab_size: int,
    head_rows: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """The packed verdict of every rule under every kind of sampling."""
    random = np.random.default_rng(0)
    contenders = random.permutation(vocab_size)[:_CONTENDERS]
    rows = _rows(vocab_size, contenders.tolist())
    openers = torch.from_numpy(np.isin(np.arange(vocab_size), contenders[-2:])).to(device)
    house = House(vocab_size, lambda hidden, scalars: 1 - 4 * scalars[..., 1], openers)
    brief = Brief(house, rows, random.random((len(rows), _SLOTS, 4)), False, device)
    brief.masks.reach({row: [0] * (_SLOTS - 1) for row in range(len(rows))})
    shape = len(rows), _SLOTS, len(contenders)
    shared = random.normal(16, 1.5, shape)

    def logits(size: int) -> Tensor:
        values = np.tile(random.normal(0, 2, size).astype(np.float32), (*shape[:2], 1))
        values[..., contenders] = shared + random.normal(0, 0.7, shape)
        return torch.from_numpy(values).to(device, dtype)

    referee, (draft_logits, target_logits) = make(brief), map(logits, head_rows)
    drafts = torch.zeros(shape[:2], dtype=torch.int64, device=device)
    counts = drafts.new_full([len(rows)], _SLOTS)
    for slot in range(_SLOTS):
        referee.score_draft(draft_logits[:, slot, None], drafts, slot, counts)
        referee.draw_draft(drafts, slot, counts)
    return referee.verdict(target_logits, None, drafts, counts)


class _Narrowing(Constraint):
    """Allows most of the contenders, then one, then most again."""

    def __init__(self, vocab_size: int, contenders: list[int]) -> None:
        self._masks = [bitmask_of(each, vocab_size) for each in (contenders[3:], contenders[:1])]

    def mask(self, drafts: list[int]) -> Bitmask:
        return self._masks[len(drafts) % 2]


def _rows(vocab_size: int, contenders: list[int]) -> list[Row]:
    rows = []
    kinds = product(RULE_NUMBERS.items(), _SAMPLING)
    # Few rows have a bias, since it makes a sampled row lossless.
    guards = zip(cycle((0, 0, 2)), cycle((False, False, False, False, True)))
    for ((rule, number), sampling), (strict_tokens, biased) in zip(kinds, guards, strict=False):
        temperature, top_k, top_p, adjusted = sampling
        settings = Settings[float](
            temperature=temperature,
            greedy=temperature == 0,
            top_k=top_k,
            top_p=top_p,
            min_p=0.05 * adjusted,
            biased=biased,
            masked=top_k > 0,
            penalised=adjusted,
            repetition=1.1 if adjusted else 1,
            presence=0.3 * adjusted,
            frequency=0.2 * adjusted,
            banned_until=2 * adjusted,
            guessed=False,
            scored=True,
            rule=number,
            since_armed=0,
            strict_tokens=strict_tokens,
            floor=adjusted,
            exponent=1,
            counts_decisions=adjusted,
            spent=1.5,
            reported=True,
        )
        history = (
            (contenders[:3], contenders[2:5] * 2, contenders[5:7]) if adjusted else ([], [], [])
        )
        bias = {contenders[7]: 2.0} if biased else {}
        constraint = _Narrowing(vocab_size, contenders) if top_k else None
        rows.append(Row(settings, rule().numbers(), *history, bias, constraint))
    return rows
