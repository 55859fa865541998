"""Runners that return chosen logits, and helpers that drive an engine."""

import math

import torch

from draftgate.engine.core import Engine, Pair
from draftgate.runners.pages import CacheCapacity
from draftgate.runners.protocol import Output, ReturnLogits
from draftgate.text.dialects import HERMES
from draftgate.text.streaming import Vocabulary
from draftgate.verify.rejection_sampler import PlainRejectionSampler
from tests.support.tiny import split_options

VERIFIERS = ["lossless", "lossy", "bild", "cascade", "fsd", "fly", "mars", "pad", "bounded"]


class Script:
    """`logits` and `hidden` are functions of the whole context.

    That context is read back through the page table, so a wrong page or position shows.
    """

    device = torch.device("cpu")
    capturable = mixes_prefill = False

    def __init__(self, logits, hidden=None, pages=512, context=256, page_size=4):
        self.capacity = CacheCapacity(page_size, pages, context)
        self.logits, self.hidden = logits, hidden
        self.passes = []
        self._cells = {}

    def forward(self, batch, want):
        self.passes.append((want, batch.counts.tolist()))
        rows, width = batch.tokens.shape
        contexts = {}
        for row, (tokens, start, count, pages) in enumerate(
            zip(
                *(
                    each.tolist()
                    for each in (batch.tokens, batch.starts, batch.counts, batch.pages)
                ),
                strict=True,
            )
        ):
            if not count:
                continue
            assert start + count <= self.capacity.context
            size = self.capacity.page_size
            cells = [(pages[at // size], at % size) for at in range(start + count)]
            self._cells.update(zip(cells[start:], tokens, strict=False))
            seen = [self._cells[cell] for cell in cells]
            if want is ReturnLogits.LAST:
                contexts[row, 0] = seen
            elif want is ReturnLogits.ALL:
                contexts |= {(row, at): seen[: start + at + 1] for at in range(count)}
        if want is ReturnLogits.NONE:
            return Output(torch.empty(rows, 0, 0))

        def table(function):
            # Padding is NaN, as it may be on a GPU.
            result = torch.full(
                (rows, 1 if want is ReturnLogits.LAST else width, len(function([0]))), math.nan
            )
            for place, context in contexts.items():
                result[place] = torch.as_tensor(function(context), dtype=torch.float32)
            return result.to(self.device)

        return Output(table(self.logits), table(self.hidden) if self.hidden else None)


def constant(probs):
    return lambda context: torch.tensor(probs).log()


def certain(token, size):
    return [20.0 * (index == token) for index in range(size)]


def reciting(tokens, size):
    """After a one-token prompt, says these tokens and then repeats the last."""
    return lambda context: certain(tokens[min(len(context), len(tokens)) - 1], size)


def harmless(hidden, scalars):
    return torch.zeros(scalars.shape[:-1])


def scripted(
    draft,
    target,
    words=None,
    eos=(),
    scorer=harmless,
    sampler=PlainRejectionSampler,
    device=None,
    special=(),
    dialect=HERMES,
    thinks=False,
    **arguments,
):
    """An engine over two scripts, or two functions. Token n is spelt `words[n]`."""
    draft, target = (each if hasattr(each, "forward") else Script(each) for each in (draft, target))
    if device:
        draft.device = target.device = device
    words = words or [f"{index} " for index in range(len(target.logits([0])))]
    special = {token: words[token] for token in (*eos, *special)}
    vocabulary = Vocabulary(
        len(words),
        frozenset(eos),
        special,
        lambda ids: "".join(words[token] for token in ids if token not in special),
        dialect,
        thinks,
    )
    return Engine(
        Pair(target, draft, vocabulary, scorer, sampler=sampler), *split_options(arguments)
    )


class Answer(list):
    """A request's updates."""

    @property
    def ids(self):
        return [token for update in self for token in update.token_ids]

    @property
    def text(self):
        return "".join(update.text for update in self)

    @property
    def summary(self):
        assert [update.final for update in self] == [False] * (len(self) - 1) + [True]
        return self[-1].result()

    @property
    def origins(self):
        return self.summary.receipt["origins"]


def submit(engine, prompt, **settings):
    answer = Answer()
    answer.generation = engine.submit(
        prompt, {"return_token_origins": True} | settings, answer.append
    )
    return answer


def drain(engine):
    for _ in range(20_000):
        if not engine.busy:
            assert not any(engine.occupancy), "a page or a place was leaked"
            return
        engine.step()
    raise AssertionError("the engine makes no progress")


def ask(engine, prompt, **settings):
    answer = submit(engine, prompt, **settings)
    drain(engine)
    return answer
