"""One round through both samplers, at start-up. It also compiles every kernel that serving needs."""

from itertools import cycle, product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftgate.base.arrays import on_device, table
from draftgate.base.errors import SetupError
from draftgate.text.bitmask import Bitmask, bitmask_of
from draftgate.text.constraint import Constraint
from draftgate.verify.fused.rejection_sampler import FusedRejectionSampler
from draftgate.verify.masks import Masks
from draftgate.verify.metadata import (
    RULE_IDS,
    SamplerConfig,
    SamplingMetadata,
    SamplingParams,
    Stages,
    TokenTables,
)
from draftgate.verify.rejection_sampler import BY_SLOT, PlainRejectionSampler, RejectionSampler
from draftgate.verify.rules import MAX_PARAMETERS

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
    found, expected = (
        sample_round(sampler, vocab_size, head_rows, dtype, device).cpu()
        for sampler in (FusedRejectionSampler, PlainRejectionSampler)
    )
    emitted = (expected[:, :_SLOTS] >= 0).repeat(1, len(BY_SLOT))
    emitted[:, :_SLOTS] = True
    gaps = (found - expected)[:, :-2].where(emitted, 0).abs()
    if not (gaps.max() < _LOG_PROB_TOLERANCE and torch.equal(found[:, -2:], expected[:, -2:])):
        raise SetupError("its verdicts differ from plain torch's on this device")


def sample_round(
    make: type[RejectionSampler],
    vocab_size: int,
    head_rows: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """The packed verdict of every rule under every kind of sampling."""
    random = np.random.default_rng(0)
    contenders = random.permutation(vocab_size)[:_CONTENDERS]
    rows, favourites = _rows(), contenders.tolist()
    openers = torch.from_numpy(np.isin(np.arange(vocab_size), contenders[-2:])).to(device)
    config = SamplerConfig(vocab_size, lambda hidden, scalars: 1 - 4 * scalars[..., 1], openers)
    metadata = sample_metadata(config, rows, random.random((len(rows), _SLOTS, 4)), favourites)
    metadata.masks.compute({row: [0] * (_SLOTS - 1) for row in range(len(rows))})
    shape = len(rows), _SLOTS, len(contenders)
    shared = random.normal(16, 1.5, shape)

    def logits(size: int) -> Tensor:
        values = np.tile(random.normal(0, 2, size).astype(np.float32), (*shape[:2], 1))
        values[..., contenders] = shared + random.normal(0, 0.7, shape)
        return torch.from_numpy(values).to(device, dtype)

    sampler, (draft_logits, target_logits) = make(metadata), map(logits, head_rows)
    drafts = torch.zeros(shape[:2], dtype=torch.int64, device=device)
    counts = drafts.new_full([len(rows)], _SLOTS)
    for slot in range(_SLOTS):
        sampler.score_draft(draft_logits[:, slot, None], drafts, slot, counts)
        sampler.draw_draft(drafts, slot, counts)
    return sampler.verdict(target_logits, None, drafts, counts)


def sample_metadata(
    config: SamplerConfig,
    rows: list[SamplingParams[float]],
    uniforms: NDArray[np.float64],
    tokens: list[int],
) -> SamplingMetadata:
    """uniforms: [rows, slots, 4]. Each rule has its default parameters. The rows' histories, bans,
    biases and masks are made from `tokens`, of which there must be eight or more."""
    device, rules = config.openers.device, list(RULE_IDS)
    # Backwards, so that a row's place in the tables is not its place in the batch.
    rows = [row._replace(state_row=len(rows) - 1 - index) for index, row in enumerate(rows)]
    tables = TokenTables(len(rows), config.vocab_size, device)
    for row in rows:
        if row.penalised:
            tables.write_uses(int(row.state_row), tokens[:3] + tokens[2:5] * 2, prompt_length=3)
        if row.biased:
            tables.write_biases(int(row.state_row), {tokens[7]: 2.0})
    rule_params = [rules[int(row.rule)]().rule_params() for row in rows]
    arrays = {
        "params": np.array(rows, np.float32),
        "rule_params": table(rule_params, MAX_PARAMETERS, np.float32),
        "uniforms": uniforms,
        "banned": np.array([tokens[5:7]] * len(rows)),
    }
    sent = on_device(arrays, device)
    narrowed = {
        at: _Narrowing(config.vocab_size, tokens) for at, row in enumerate(rows) if row.masked
    }
    return SamplingMetadata(
        config=config,
        stages=Stages.of(rows),
        params=sent["params"],
        rule_params=sent["rule_params"],
        uniforms=sent["uniforms"],
        banned=sent["banned"],
        tables=tables,
        masks=Masks(narrowed, (len(rows), uniforms.shape[1], config.vocab_size), device),
    )


class _Narrowing(Constraint):
    """Allows most of the contenders, then one, then most again."""

    def __init__(self, vocab_size: int, contenders: list[int]) -> None:
        self._masks = [bitmask_of(each, vocab_size) for each in (contenders[3:], contenders[:1])]

    def mask(self, drafts: list[int]) -> Bitmask:
        return self._masks[len(drafts) % 2]


def _rows() -> list[SamplingParams[float]]:
    rows = []
    kinds = product(RULE_IDS.values(), _SAMPLING)
    # Few rows have a bias, since it makes a sampled row lossless.
    guards = zip(cycle((0, 0, 2)), cycle((False, False, False, False, True)))
    for (number, sampling), (strict_tokens, biased) in zip(kinds, guards, strict=False):
        temperature, top_k, top_p, adjusted = sampling
        params = SamplingParams[float](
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
            min_tokens_left=2 * adjusted,
            has_draft_probs=True,
            rule=number,
            strict_position=0,
            strict_tokens=strict_tokens,
            floor=adjusted,
            exponent=1,
            counts_decisions=adjusted,
            spent=1.5,
            wants_log_probs=True,
            state_row=0,
        )
        rows.append(params)
    return rows
