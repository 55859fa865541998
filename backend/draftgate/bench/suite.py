"""Runs the whole benchmark."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from draftgate.bench.profile import profile_round
from draftgate.bench.results import Results, Run
from draftgate.bench.runs import Contender, Tally, load_transformers, ours, theirs
from draftgate.bench.steps import copy_bandwidth, step_costs
from draftgate.engine.core import Engine
from draftgate.loading import load_engine
from draftgate.model.checkpoint import Checkpoint
from draftgate.model.ops import PAGE_SIZE
from draftgate.model.pairing import choose_dtype, open_pair
from draftgate.options import Limits, ModelOptions
from draftgate.progress import Report
from draftgate.prompts import PromptEncoder
from draftgate.runners.compiled.manifest import Manifest

_WARM_UP_TOKENS = 4


@dataclass(frozen=True)
class Workload:
    batch_sizes: list[int]
    prompts: list[str]  # unused with random weights, which get `context` random ids
    batches: int
    max_tokens: int
    k: int
    context: int
    agreements: list[float]  # with random weights, the chance that one slot accepts
    transformers: bool
    profile: bool


def run_bench(options: ModelOptions, workload: Workload, report: Report) -> Results:
    # Without this, whichever contender ran second would get its prompts for free.
    changes = {"prefix_reuse": False, "max_batch_size": max(workload.batch_sizes)}
    draft, target = open_pair(options)
    prompts = _prompts(draft, target, workload, max(workload.batch_sizes) * workload.batches)
    if options.runtime == "torch" and not options.kv_cache_tokens:
        # No more than the work needs, which leaves transformers room for its own copy of the models.
        longest = max(workload.context, *map(len, prompts)) + workload.max_tokens + 4 * PAGE_SIZE
        changes["kv_cache_tokens"] = max(workload.batch_sizes) * longest
    options = options.model_copy(update=changes)
    limits = Limits(min_strict_tokens=0, max_request_seconds=86_400)
    engine = load_engine(draft, target, options, limits, report)
    device = engine.pair.target.device
    built = Manifest.read(options.engines / "target") if options.engines else None
    dtype = choose_dtype(built.dtype if built else options.dtype, device)
    bandwidth = copy_bandwidth(device)

    steps, runs, profiles = [], [], []
    for size in workload.batch_sizes:
        report(f"Timing steps at batch {size}", 0, 1)
        steps += step_costs(engine, size, workload.context, workload.k, bandwidth)
        report(f"Timing steps at batch {size}", 1, 1)
        contenders = _our_contenders(engine, workload)
        if workload.transformers and size == 1:
            end_ids = [] if engine.pair.random_weights else sorted(engine.pair.vocabulary.eos_ids)
            model, assistant = (load_transformers(each, device, dtype) for each in (target, draft))
            contenders.append((Tally("transformers generate"), theirs(model, end_ids)))
            if not engine.pair.random_weights:  # it has no way to make up an acceptance
                contenders.append(
                    (Tally("transformers assisted"), theirs(model, end_ids, assistant))
                )
        batches = prompts[: size * workload.batches]
        runs += _race(contenders, batches, size, workload.max_tokens, device, report)
        if workload.profile:
            report(f"Profiling rounds at batch {size}", 0, 1)
            sizes = size, workload.context, workload.k, workload.max_tokens
            profiles.append(profile_round(engine.pair, options, *sizes))
            report(f"Profiling rounds at batch {size}", 1, 1)

    return Results(
        draft=draft.name,
        target=target.name,
        hardware=describe_hardware(device),
        runtime=options.runtime,
        dtype=str(dtype).removeprefix("torch."),
        torch=torch.__version__,
        synthetic_acceptance=engine.pair.random_weights,
        num_draft_tokens=workload.k,
        context=workload.context,
        bandwidth_gb_per_s=bandwidth / 1e9,
        steps=steps,
        runs=runs,
        profiles=profiles,
    )


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.machine()}, {torch.get_num_threads()} threads"


def _our_contenders(engine: Engine, workload: Workload) -> list[tuple[Tally, Contender]]:
    alone: dict[str, Any] = {"num_draft_tokens": 0}
    speculative: dict[str, Any] = {"num_draft_tokens": workload.k}
    if not engine.pair.random_weights:
        return [
            (Tally("target alone"), ours(engine, alone)),
            (Tally("lossless"), ours(engine, speculative)),
        ]
    # Random models never agree, and greedy `lossy` accepts a mismatch with chance epsilon.
    # With no EOS, nothing re-arms, and every request runs its full length.
    speculative |= {"end_id": -1, "verifier": "lossy", "strict_tokens": 0}
    contenders = [(Tally("target alone"), ours(engine, alone | {"end_id": -1}))]
    for agreement in workload.agreements:
        tally = Tally(f"synthetic acceptance, agreement {agreement:g}", exact=False)
        contenders.append((tally, ours(engine, speculative | {"epsilon": agreement})))
    return contenders


def _prompts(
    draft: Checkpoint, target: Checkpoint, workload: Workload, count: int
) -> list[list[int]]:
    if draft.random or target.random:
        shape = count, workload.context
        return np.random.default_rng(0).integers(target.vocab_size, size=shape).tolist()
    encoder = PromptEncoder(target.tokenizer, Limits().max_prompt_bytes)
    return [
        encoder.encode_question(workload.prompts[index % len(workload.prompts)])
        for index in range(count)
    ]


def _race(
    contenders: list[tuple[Tally, Contender]],
    prompts: list[list[int]],
    size: int,
    max_tokens: int,
    device: torch.device,
    report: Report,
) -> list[Run]:
    """Contenders take turns on each batch, so that a slow spell of the machine hits them all."""
    stage, done = f"Generating at batch {size}", 0
    total = len(prompts) // size * len(contenders)
    report(stage, done, total)
    for _, contender in contenders:
        if device.type == "cuda":  # each shape compiles when first met, and is captured when next
            for _ in range(2):
                contender(prompts[:size], max_tokens, Tally("warm-up"))
        else:
            contender([prompt[-8:] for prompt in prompts[:size]], _WARM_UP_TOKENS, Tally("warm-up"))
    for first in range(0, len(prompts), size):
        for tally, contender in contenders:
            contender(prompts[first : first + size], max_tokens, tally)
            done += 1
            report(stage, done, total)
    return [tally.against(contenders[0][0], size) for tally, _ in contenders]
