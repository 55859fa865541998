"""From options to a ready engine."""

from draftgate.engine.core import Engine, Pair
from draftgate.model.checkpoint import Checkpoint
from draftgate.model.pairing import shared_vocabulary
from draftgate.options import DEFAULT_DRAFT_TOKENS, Limits, ModelOptions
from draftgate.pivot.head import find_head
from draftgate.progress import Report, silent
from draftgate.runners.torch_loader import load_torch_runners


def load_engine(
    draft: Checkpoint,
    target: Checkpoint,
    options: ModelOptions,
    limits: Limits,
    report: Report = silent,
    taps: tuple[int, ...] | None = None,
) -> Engine:
    """`taps` are layers to expose for labelling, in ascending order, in place of a pivot head."""
    vocabulary = shared_vocabulary(draft, target)
    head = None
    if taps is None:
        head = find_head(options.pivot_head, target)
        taps = () if head is None or head.layer is None else (head.layer,)
    draft_runner, target_runner = load_torch_runners(draft, target, options, taps, report)
    if head:
        head.to(target_runner.device)
    pair = Pair(target_runner, draft_runner, vocabulary, head, draft.random or target.random)
    engine = Engine(pair, options, limits)
    report("Warming up", 0, 1)
    _warm_up(engine)
    report("Warming up", 1, 1)
    return engine


def labelling_layers(asked: list[int], target: Checkpoint, options: ModelOptions) -> tuple[int, ...]:
    """The hidden states to keep with each label."""
    return tuple(sorted(set(map(target.architecture.tap, asked or [None]))))


def _warm_up(engine: Engine) -> None:
    """Compile the common kernels now, and fail now if the models cannot run at all."""
    on_gpu = engine.pair.target.device.type == "cuda"
    prompt = [1] * min(64 if on_gpu else 2, engine.terms.context // 2)
    length = min(3 if on_gpu else 1, engine.terms.context - len(prompt))
    for k in (0, DEFAULT_DRAFT_TOKENS) if on_gpu else (DEFAULT_DRAFT_TOKENS,):
        engine.generate([prompt], {"num_draft_tokens": k, "max_tokens": length, "ignore_eos": True})
