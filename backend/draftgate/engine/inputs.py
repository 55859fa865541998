"""A round's requests as data, for the referee and for the target."""

import numpy as np
import torch

from draftgate.base.arrays import on_device, table
from draftgate.engine.chance import uniforms
from draftgate.engine.generation import Generation
from draftgate.engine.scheduler import Sequence
from draftgate.runners.pages import Extent
from draftgate.verify.brief import RULE_NUMBERS, Brief, House, Row, Settings
from draftgate.verify.rules.lossless import Lossless
from draftgate.verify.schedule import EXPONENTS

_LEAST_TOP_P = 1e-9  # which keeps the best token


def brief_of(generations: list[Generation], house: House, device: torch.device) -> Brief:
    slots = 1 + max(each.sequence.k for each in generations)
    keys, rounds = [each.key for each in generations], [each.rounds for each in generations]
    rows = [_row(each, house.vocab_size) for each in generations]
    rejections = slots > 1 and any(each.until_rejection for each in generations)
    return Brief(house, rows, uniforms(keys, rounds, slots), rejections, device)


def _row(generation: Generation, vocab_size: int) -> Row:
    request, sequence = generation.request, generation.sequence
    asked, drafter, penalised = request.settings, sequence.drafter, request.penalised
    scored = drafter is not None and drafter.has_distribution
    judged = drafter and (scored or request.rule.judges_guesses) and not generation.strict
    # A constraint bans the end itself, since it knows when nothing else is left.
    bans = generation.end_ids and not sequence.constraint
    banned_until = max(0, asked.min_tokens - generation.generated) if bans else 0
    described = asked.top_logprobs is not None
    settings = Settings[float](
        temperature=request.temperature,
        greedy=request.greedy,
        top_k=min(asked.top_k, vocab_size),
        top_p=max(request.top_p, _LEAST_TOP_P),
        min_p=asked.min_p,
        biased=bool(asked.logit_bias),
        masked=bool(sequence.constraint),
        penalised=penalised,
        repetition=asked.repetition_penalty,
        presence=asked.presence_penalty,
        frequency=asked.frequency_penalty,
        banned_until=banned_until,
        guessed=drafter is not None and not scored,
        scored=scored,
        rule=RULE_NUMBERS[type(request.rule) if judged else Lossless],
        since_armed=generation.guard.since_armed,
        strict_tokens=request.strict_tokens,
        floor=request.terms.floor,
        exponent=EXPONENTS.get(asked.schedule, request.gamma),
        counts_decisions=request.strict_count == "decisions",
        spent=generation.spent,
        # A lossy rule's are for the metrics of relaxed tokens.
        reported=asked.return_log_probs or described or generation.until_rejection or bool(judged),
    )
    return Row(
        settings,
        request.rule_numbers,
        request.prompt if penalised else [],
        sequence.tokens[len(request.prompt) :] if penalised else [],
        sorted(generation.end_ids) if banned_until else [],
        asked.logit_bias,
        sequence.constraint,
    )


def target_inputs(
    sequences: list[Sequence], device: torch.device
) -> tuple[dict[str, torch.Tensor], Extent]:
    pages = table([each.target.pages for each in sequences])
    arrays = {
        "last_token": np.array([[each.tokens[-1]] for each in sequences]),
        "starts": np.array([len(each.tokens) - 1 for each in sequences]),
        "pages": pages,
    }
    longest = max(len(each.tokens) + each.k for each in sequences)
    return on_device(arrays, device), Extent.of(pages, longest)
