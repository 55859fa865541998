"""Choosing a draft and a target, and checking that they speak the same tokens."""

from functools import partial
from pathlib import Path

import torch

from draftgate.base.errors import SetupError, quoted
from draftgate.base.options import NO_DRAFT, ModelOptions
from draftgate.model.checkpoint import Checkpoint
from draftgate.model.devices import choose_device
from draftgate.model.stored import open_checkpoint
from draftgate.runners.compiled.manifest import Manifest
from draftgate.text.dialects import dialect_of, handover_of, template_source
from draftgate.text.pieces import byte_speller
from draftgate.text.streaming import Vocabulary

GPU_TARGET = "Qwen/Qwen3-8B"
SMALL_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
USUAL_DRAFTS = {
    GPU_TARGET: "Qwen/Qwen3-0.6B",
    SMALL_TARGET: "HuggingFaceTB/SmolLM2-135M-Instruct",
    "qwen3-8b": "qwen3-0.6b",
    "toy-target": "toy-draft",
}
_GPU_PAIR_BYTES = 21 * 2**30  # 16.4 GiB of weights, a cache, and room to work


def choose_target(options: ModelOptions) -> str:
    if options.target:
        return options.target
    if options.engines:
        return Manifest.read(options.engines / "target").checkpoint
    if options.draft not in (None, NO_DRAFT):
        raise SetupError("--draft needs --target as well")
    device = choose_device(options.device)
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return GPU_TARGET if memory >= _GPU_PAIR_BYTES else SMALL_TARGET


def choose_models(options: ModelOptions) -> tuple[str, str]:
    """The draft's name and the target's, with the defaults filled in."""
    target = choose_target(options)
    draft = options.draft or (
        _built_draft(options.engines) if options.engines else USUAL_DRAFTS.get(target)
    )
    if draft is None:
        raise SetupError(
            f"--target {target} needs --draft: a smaller model with the same tokenizer, "
            "or none, for look-up alone"
        )
    return draft, target


def _built_draft(engines: Path) -> str:
    if f"--draft={NO_DRAFT}" in Manifest.read(engines / "target").build_arguments:
        return NO_DRAFT
    return Manifest.read(engines / "draft").checkpoint


def open_pair(options: ModelOptions) -> tuple[Checkpoint | None, Checkpoint]:
    draft, target = choose_models(options)
    return None if draft == NO_DRAFT else open_checkpoint(draft), open_checkpoint(target)


def open_both(options: ModelOptions, purpose: str) -> tuple[Checkpoint, Checkpoint]:
    """For work that is about the draft model."""
    draft, target = open_pair(options)
    if draft is None:
        raise SetupError(
            f"{purpose} needs a draft model: look-up's drafts are always verified losslessly"
        )
    return draft, target


def _check_same_tokens(draft: Checkpoint, target: Checkpoint) -> None:
    spelt_by_draft, spelt_by_target = (
        {index: token for token, index in each.tokenizer.get_vocab().items()}
        for each in (draft, target)
    )
    for index in range(max(target.vocab_size, draft.vocab_size)):
        ours, theirs = spelt_by_target.get(index), spelt_by_draft.get(index)
        if ours != theirs:
            raise SetupError(
                f"the tokenizers differ at id {index}: it is {quoted(ours)} in {target.name} "
                f"and {quoted(theirs)} in {draft.name}"
            )


def shared_vocabulary(
    draft: Checkpoint | None, target: Checkpoint, dialect: str = "auto"
) -> Vocabulary:
    if draft:
        _check_same_tokens(draft, target)
    size = target.vocab_size
    for each in filter(None, (draft, target)):
        if each.architecture.vocab_size < size:
            raise SetupError(
                f"{each.name} predicts {each.architecture.vocab_size} ids, "
                f"but its tokenizer has {size}"
            )
    backend = target.tokenizer.backend_tokenizer
    added = backend.get_added_tokens_decoder()
    template = template_source(target.tokenizer)
    spoken = dialect_of(template, dialect)
    return Vocabulary(
        size=size,
        eos_ids=frozenset(index for index in target.eos_ids if 0 <= index < size),
        special={index: token.content for index, token in added.items() if token.special},
        decode=partial(backend.decode, skip_special_tokens=True),
        dialect=spoken,
        thinks=spoken.thinking[1] in template,
        encode=lambda text: backend.encode(text, add_special_tokens=False).ids,
        spell=byte_speller(backend),
        handover=handover_of(target.tokenizer, spoken),
    )
