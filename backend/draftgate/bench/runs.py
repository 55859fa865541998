"""Times whole generations: through our engine, and through transformers for comparison."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig

from draftgate.bench.results import Run
from draftgate.engine.core import Engine
from draftgate.engine.update import Update
from draftgate.model.checkpoint import Checkpoint


@dataclass
class Tally:
    """One contender's totals."""

    name: str
    exact: bool = True  # its ids ought to be the target's
    seconds: float = 0
    ids: list[list[int]] = field(default_factory=list)
    drafted: int = 0
    accepted: int = 0
    rounds: int = 0
    steps: list[float] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.ids))

    def against(self, baseline: "Tally", batch_size: int) -> Run:
        return Run(
            name=self.name,
            batch_size=batch_size,
            tokens=self.tokens,
            seconds=self.seconds,
            speedup=(self.tokens / self.seconds) / (baseline.tokens / baseline.seconds),
            same_ids=self.ids == baseline.ids if self.exact and self is not baseline else None,
            acceptance_rate=self.accepted / self.drafted if self.drafted else None,
            tokens_per_round=self.tokens / self.rounds if self.rounds else None,
            round_milliseconds=statistics.median(self.steps) * 1e3 if self.steps else None,
        )


Contender = Callable[
    [list[list[int]], int, Tally], None
]  # (a batch of prompts, max_tokens, totals)


def ours(engine: Engine, settings: dict[str, Any]) -> Contender:
    def run(prompts: list[list[int]], max_tokens: int, tally: Tally) -> None:
        answers: list[list[Update]] = [[] for _ in prompts]
        began = time.perf_counter()
        for seed, (prompt, answer) in enumerate(zip(prompts, answers, strict=True), len(tally.ids)):
            engine.submit(
                prompt, settings | {"max_tokens": max_tokens, "seed": seed}, answer.append
            )
        while engine.busy:
            step_began = time.perf_counter()
            engine.step()
            tally.steps.append(time.perf_counter() - step_began)
        tally.seconds += time.perf_counter() - began
        for (update,) in answers:
            summary = update.result()
            tally.ids.append(update.token_ids)
            tally.drafted += summary.drafted
            tally.accepted += summary.accepted
            tally.rounds += summary.receipt["rounds"]

    return run


def load_transformers(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Any:
    """From our own reading of the weights, so that named shapes work too."""
    names = checkpoint.architecture.tensor_shapes()
    weights = {name: checkpoint.tensor(name, device).to(dtype) for name in names}
    model = MODEL_FOR_CAUSAL_LM_MAPPING[type(checkpoint.config)].from_pretrained(
        None, config=checkpoint.config, state_dict=weights, dtype=dtype
    )
    return model.to(device)


def theirs(model: Any, end_ids: list[int], assistant: Any = None) -> Contender:
    """One prompt at a time, which is all that assisted generation takes."""

    def run(prompts: list[list[int]], max_tokens: int, tally: Tally) -> None:
        config = GenerationConfig(
            do_sample=False, max_new_tokens=max_tokens, eos_token_id=end_ids or None, pad_token_id=0
        )
        for prompt in prompts:
            began = time.perf_counter()
            ids = torch.tensor([prompt], device=model.device)
            output = model.generate(
                ids, config, attention_mask=torch.ones_like(ids), assistant_model=assistant
            )
            tally.ids.append(output[0, len(prompt) :].tolist())
            tally.seconds += time.perf_counter() - began

    return run
