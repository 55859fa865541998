"""Runs llama.cpp for comparison, through llama-cpp-python's binding of its C interface.

That package's own loop has no draft model, and with any drafter it computes logits for every prompt
token. The loop here works like llama.cpp's server: one pass a block, and no unused logits.
"""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from timeit import repeat

import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from numpy.typing import NDArray

from draftgate.base.errors import SetupError
from draftgate.bench.comparison import BenchCase, CaseTotals

_BLOCKS = (1, 2, 4, 6, 8, 12)  # tokens in each pass that is timed, to choose a draft length
_DRAFT_AGREEMENT, _LOOKUP_AGREEMENT = 0.8, 0.9  # typical of workloads where each pays
_LEAST_CONFIDENCE, _LOOKUP_NGRAM = 0.5, 3
_BATCH_TOKENS = 512

Propose = Callable[[list[int], int], list[int]]  # takes the sequence and the most tokens to draft


class LlamaCppModel:
    def __init__(self, path: Path, context: int, threads: int, flash_attention: bool) -> None:
        try:
            self._llama = llama_cpp.Llama(
                str(path),
                n_ctx=context,
                n_batch=_BATCH_TOKENS,
                n_threads=threads,
                n_threads_batch=threads,
                flash_attn=flash_attention,
                use_mmap=False,  # weights are read faster without it
                verbose=False,
            )
        except ValueError as error:
            raise SetupError(f"llama.cpp cannot load {path}: {error}") from error
        self.vocab_size = self._llama.n_vocab()
        self._batch = llama_cpp.llama_batch_init(_BATCH_TOKENS, 0, 1)
        self._cached: list[int] = []
        prompt = [0] * 32
        self.logits(prompt, 1)
        self.seconds = {  # the time of one pass, by its number of tokens
            size: min(repeat(partial(self.logits, prompt + [0] * size, size), number=1, repeat=2))
            for size in _BLOCKS
        }

    def forget(self) -> None:
        self._cached = []

    def logits(self, tokens: list[int], last: int) -> list[NDArray[np.float32]]:
        """Return [vocab] logits for each of the `last` tokens. A cached prefix is not read again."""
        wanted, context, batch = len(tokens) - last, self._llama.ctx, self._batch
        start = min(wanted, _shared(self._cached, tokens))
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), 0, start, -1)
        rows = []
        for first in range(start, len(tokens), _BATCH_TOKENS):
            positions = range(first, min(first + _BATCH_TOKENS, len(tokens)))
            batch.n_tokens = len(positions)
            for index, position in enumerate(positions):
                batch.token[index], batch.pos[index] = tokens[position], position
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
                batch.logits[index] = position >= wanted
            if status := llama_cpp.llama_decode(context, batch):
                raise SetupError(f"llama.cpp failed to decode, with status {status}")
            for index in range(max(0, wanted - first), len(positions)):
                row = llama_cpp.llama_get_logits_ith(context, index)
                rows.append(np.ctypeslib.as_array(row, (self.vocab_size,)).copy())
        self._cached = list(tokens)
        return rows

    def propose(self, tokens: list[int], most: int) -> list[int]:
        drafts: list[int] = []
        while len(drafts) < most:
            (logits,) = self.logits(tokens + drafts, 1)
            drafts.append(int(logits.argmax()))
            if 1 / np.exp(logits - logits.max()).sum() < _LEAST_CONFIDENCE:
                break
        return drafts


def load(path: Path, context: int, threads: int, vocab_size: int) -> LlamaCppModel:
    """Load the model with or without flash attention, whichever is faster on this machine."""
    models = (LlamaCppModel(path, context, threads, flash) for flash in (True, False))
    model = min(models, key=lambda each: sum(each.seconds.values()))
    if model.vocab_size < vocab_size:
        raise SetupError(f"{path} has {model.vocab_size} tokens, and the target has {vocab_size}")
    return model


def cases(
    name: str, target: LlamaCppModel, draft: LlamaCppModel | None, end_ids: Collection[int]
) -> list[BenchCase]:
    def generate(
        propose: Propose, prompts: list[list[int]], max_tokens: int, totals: CaseTotals
    ) -> None:
        for prompt in prompts:
            for model in filter(None, (target, draft)):
                model.forget()
            totals.ids.append(_answer(target, propose, prompt, max_tokens, end_ids, totals))

    def way(label: str, propose: Propose, agreement: float, step_seconds: float) -> BenchCase:
        """Speculate with `propose`, at the k that llama.cpp's own timings favour."""

        def rate(k: int) -> float:
            return (1 - agreement ** (k + 1)) / (target.seconds[k + 1] + k * step_seconds)

        k = max((size - 1 for size in _BLOCKS[1:]), key=rate)
        capped = partial(generate, lambda tokens, most: propose(tokens, min(most, k)))
        title = f"llama.cpp {name}, {label} of {k}"
        return BenchCase(title, capped, exact=False, peer=name, speculates=True)

    alone = partial(generate, lambda tokens, most: [])
    return [
        BenchCase(f"llama.cpp {name}, alone", alone, exact=False, peer=name),
        way("look-up", _look_up, _LOOKUP_AGREEMENT, 0),
        *([way("draft", draft.propose, _DRAFT_AGREEMENT, draft.seconds[1])] if draft else []),
    ]


def _answer(
    target: LlamaCppModel,
    propose: Propose,
    prompt: list[int],
    max_tokens: int,
    end_ids: Collection[int],
    totals: CaseTotals,
) -> list[int]:
    answer: list[int] = []
    while len(answer) < max_tokens:
        drafts = propose(prompt + answer, max_tokens - len(answer) - 1)
        rows = target.logits(prompt + answer + drafts, len(drafts) + 1)
        best = [int(row.argmax()) for row in rows]
        accepted = _shared(drafts, best)
        totals.rounds += 1
        totals.drafted += len(drafts)
        totals.accepted += accepted
        for token in best[: accepted + 1]:
            answer.append(token)
            if token in end_ids:
                return answer
    return answer


def _look_up(tokens: list[int], most: int) -> list[int]:
    return LlamaPromptLookupDecoding(_LOOKUP_NGRAM, most)(np.array(tokens, np.intc)).tolist()


def _shared(first: list[int], second: list[int]) -> int:
    """Return the length of the two lists' common prefix."""
    differing = (at for at, (one, two) in enumerate(zip(first, second, strict=False)) if one != two)
    return next(differing, min(len(first), len(second)))
