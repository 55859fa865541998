"""A step's requests as arrays. With `round.py`, which reads them, it is the host-device boundary."""

from collections.abc import Hashable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftgate.drafters.protocol import Followed
from draftgate.engine.chance import uniforms
from draftgate.engine.generation import Generation
from draftgate.engine.request import Request
from draftgate.engine.scheduler import Sequence
from draftgate.runners.launch import Arrays, bucket, doubling, extent, table
from draftgate.runners.pages import Capacity, Extent
from draftgate.verify.rule import Rule
from draftgate.verify.rules import MAX_PARAMETERS, RULES
from draftgate.verify.schedule import EXPONENTS

_FEW_CANDIDATES = 128


@dataclass(frozen=True)
class RoundShape:
    """With the arrays' names and shapes, all that decides which kernels a round launches."""

    k: int  # no row drafts more
    drafters: tuple[tuple[str, Hashable], ...]  # those at work, each with its own shape
    rules: tuple[type[Rule], ...]
    candidates: int  # the tokens that top-k and top-p rank; 0 if no row cuts
    log_probs: bool
    rejections: bool
    target_extent: Extent | None


def round_arrays(
    generations: list[Generation], vocab_size: int, target: Capacity, graphed: bool
) -> tuple[RoundShape, Arrays]:
    """`graphed` rounds sizes up, so that many rounds share one CUDA graph."""
    sequences = [generation.sequence for generation in generations]
    requests = [generation.request for generation in generations]
    k = max(each.width if graphed else each.k for each in sequences)
    drafters, arrays = _drafters(sequences, graphed)
    arrays |= _positions(sequences) | _sampling(generations, vocab_size)
    arrays["uniforms"] = uniforms(
        [each.key for each in generations], [each.rounds for each in generations], k + 1
    )
    used = {type(each.request.rule) for each in generations if _lenient(each.sequence)}
    rules = tuple(rule for rule in RULES.values() if rule in used)
    if k:
        arrays |= _verifiers(generations, rules)
    longest = max(len(each.tokens) for each in sequences) + k
    shape = RoundShape(
        k=k,
        drafters=drafters,
        rules=rules,
        candidates=max(_candidates(request, vocab_size) for request in requests),
        log_probs=any(request.settings.return_log_probs for request in requests),
        rejections=k > 0 and any(each.until_rejection for each in generations),
        target_extent=extent(target, arrays["target_pages"], longest) if graphed else None,
    )
    return shape, _padded(arrays) if graphed else arrays


def _column(values: list[Any], dtype: Any = np.float32) -> NDArray[Any]:
    return np.array(values, dtype)[:, None]


def _lenient(sequence: Sequence) -> bool:
    return sequence.drafter is not None and sequence.drafter.has_distribution


def _drafters(
    sequences: list[Sequence], graphed: bool
) -> tuple[tuple[tuple[str, Hashable], ...], Arrays]:
    at_work = sorted({each.drafter for each in sequences if each.drafter}, key=attrgetter("name"))
    numbers = [at_work.index(each.drafter) + 1 if each.drafter else 0 for each in sequences]
    shapes, arrays = [], {"drafter": _column(numbers, np.int64)}
    for drafter in at_work:
        rows: list[Followed | None] = [
            each if each.drafter is drafter else None for each in sequences
        ]
        shape, own = drafter.stage(rows, graphed)
        shapes.append((drafter.name, shape))
        arrays |= {f"{drafter.name}.{name}": array for name, array in own.items()}
    return tuple(shapes), arrays


def _positions(sequences: list[Sequence]) -> Arrays:
    return {
        "live": np.ones(len(sequences), np.int64),
        "last_token": _column([each.tokens[-1] for each in sequences], np.int64),
        "target_starts": np.array([len(each.tokens) - 1 for each in sequences]),
        "target_pages": table([each.target.pages for each in sequences]),
    }


def _sampling(generations: list[Generation], vocab_size: int) -> Arrays:
    requests = [generation.request for generation in generations]
    settings = [request.settings for request in requests]
    arrays = {"temperature": _column([request.temperature for request in requests])}
    if not all(request.greedy for request in requests):
        arrays["greedy"] = _column([request.greedy for request in requests], np.bool_)
        arrays["top_k"] = _column([min(each.top_k, vocab_size) for each in settings], np.int64)
        arrays["top_p"] = _column([max(request.top_p, 1e-9) for request in requests])
    if any(request.penalised for request in requests):
        histories = [each.sequence.tokens if each.request.penalised else [] for each in generations]
        arrays["history"] = table(histories)
        arrays["prompt_length"] = _column([len(each.prompt) for each in requests], np.int64)
        arrays["length"] = _column([len(history) for history in histories], np.int64)
        arrays["repetition"] = _column([each.repetition_penalty for each in settings])
        arrays["presence"] = _column([each.presence_penalty for each in settings])
        arrays["frequency"] = _column([each.frequency_penalty for each in settings])
    banned_for = [
        each.request.settings.min_tokens - each.generated if each.end_ids else 0
        for each in generations
    ]
    if max(banned_for) > 0:
        width = max(1, *(len(each.end_ids) for each in generations))
        arrays["banned"] = table([(sorted(each.end_ids) * width)[:width] for each in generations])
        arrays["banned_until"] = _column(banned_for, np.int64)
    return arrays


def _verifiers(generations: list[Generation], rules: tuple[type[Rule], ...]) -> Arrays:
    requests = [generation.request for generation in generations]
    numbers = {rule: index for index, rule in enumerate(rules)}
    return {
        "lenient": _column([_lenient(generation.sequence) for generation in generations]),
        "rule": _column([numbers.get(type(request.rule), -1) for request in requests], np.int64),
        "rule_numbers": table([one.rule.numbers() for one in requests], MAX_PARAMETERS, np.float32),
        "since_armed": _column([generation.since_armed for generation in generations]),
        "strict_tokens": _column([request.strict_tokens for request in requests]),
        "exponent": _column([EXPONENTS.get(one.settings.schedule, one.gamma) for one in requests]),
    }


def _candidates(request: Request, vocab_size: int) -> int:
    top_k = request.settings.top_k
    if request.greedy or (not top_k and request.top_p == 1):
        return 0
    return min(_FEW_CANDIDATES, vocab_size) if 0 < top_k <= _FEW_CANDIDATES else vocab_size


def _padded(arrays: Arrays) -> Arrays:
    """A row of zeros has no real tokens, so it touches no cache."""
    rows = bucket(len(arrays["live"]))
    padded = {}
    for name, array in arrays.items():
        shape = [rows, *array.shape[1:]]
        if name.endswith(("pages", "history")):
            shape[1] = doubling(shape[1])
        padded[name] = np.zeros(shape, array.dtype)
        padded[name][tuple(map(slice, array.shape))] = array
    return padded
