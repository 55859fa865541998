"""A request's settings, as the numbers that the rejection sampler reads."""

from draftgate.admission.request import Request
from draftgate.verify.metadata import RULE_IDS, SamplingParams
from draftgate.verify.schedule import EXPONENTS

_LEAST_TOP_P = 1e-9  # which keeps the best token


def sampling_params(request: Request) -> SamplingParams[float]:
    """The values before the request's first token."""
    asked = request.settings
    return SamplingParams(
        strict_position=0,
        spent=0,
        min_tokens_left=asked.min_tokens,
        rule=RULE_IDS[type(request.rule)],
        has_draft_probs=False,
        wants_log_probs=asked.return_log_probs or asked.top_logprobs is not None,
        temperature=request.temperature,
        greedy=request.greedy,
        top_k=min(asked.top_k, request.admission.vocab_size),
        top_p=max(request.top_p, _LEAST_TOP_P),
        min_p=asked.min_p,
        biased=bool(asked.logit_bias),
        masked=request.constrained,
        penalised=request.penalised,
        repetition=asked.repetition_penalty,
        presence=asked.presence_penalty,
        frequency=asked.frequency_penalty,
        strict_tokens=request.strict_tokens,
        floor=request.admission.floor,
        exponent=EXPONENTS.get(asked.schedule, request.gamma),
        counts_decisions=request.strict_count == "decisions",
        state_row=0,
    )
