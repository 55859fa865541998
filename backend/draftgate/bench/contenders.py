"""The ways to generate a batch: our engine in process, our engine behind Triton, and transformers."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import GenerationConfig

from draftgate.bench.race import Generate, Tally
from draftgate.engine.core import Engine
from draftgate.engine.update import Update
from draftgate.serving import client


def in_process(engine: Engine, settings: dict[str, Any]) -> Generate:
    def run(prompts: list[list[int]], max_tokens: int, tally: Tally) -> None:
        answers: list[list[Update]] = [[] for _ in prompts]
        requests = _requests(settings, len(prompts), max_tokens, tally)
        for prompt, request, answer in zip(prompts, requests, answers, strict=True):
            engine.submit(prompt, request, answer.append)
        while engine.busy:
            began = time.perf_counter()
            engine.step()
            tally.steps.append(time.perf_counter() - began)
        for (update,) in answers:
            tally.add(update.outputs())

    return run


def served(url: str, settings: dict[str, Any]) -> Generate:
    def ask(prompt: list[int], request: dict[str, Any]) -> dict[str, Any]:
        return client.merged(list(client.stream(url, request | {"input_ids": prompt})))

    def run(prompts: list[list[int]], max_tokens: int, tally: Tally) -> None:
        requests = _requests(settings, len(prompts), max_tokens, tally)
        with ThreadPoolExecutor(len(prompts)) as pool:
            for outputs in pool.map(ask, prompts, requests):
                tally.add(outputs)

    return run


def _requests(
    settings: dict[str, Any], count: int, max_tokens: int, tally: Tally
) -> list[dict[str, Any]]:
    """Seed the requests so that a run repeats, if they fix k. A seed would stop the engine adapting k."""
    fixed, settings = "num_draft_tokens" in settings, tally.guide | settings
    return [
        ({"seed": len(tally.ids) + index} if fixed else {}) | settings | {"max_tokens": max_tokens}
        for index in range(count)
    ]


def theirs(model: Any, end_ids: list[int], assistant: Any = None) -> Generate:
    """Generate with transformers, one prompt at a time, since assisted generation takes no batch."""

    def run(prompts: list[list[int]], max_tokens: int, tally: Tally) -> None:
        config = GenerationConfig(
            do_sample=False, max_new_tokens=max_tokens, eos_token_id=end_ids or None, pad_token_id=0
        )
        for prompt in prompts:
            ids = torch.tensor([prompt], device=model.device)
            output = model.generate(
                ids, config, attention_mask=torch.ones_like(ids), assistant_model=assistant
            )
            tally.ids.append(output[0, len(prompt) :].tolist())

    return run
