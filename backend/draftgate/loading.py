"""From options to a ready engine."""

from pathlib import Path

from draftgate.engine.core import Engine, Pair
from draftgate.errors import SetupError
from draftgate.model.checkpoint import Checkpoint
from draftgate.model.pairing import choose_device, open_pair, shared_vocabulary
from draftgate.options import DEFAULT_DRAFT_TOKENS, Limits, ModelOptions
from draftgate.pivot.head import PivotHead, shipped_head
from draftgate.progress import Report, silent
from draftgate.runners import torch_loader
from draftgate.runners.compiled import loader as compiled_loader
from draftgate.runners.compiled.manifest import Manifest


def load_engine(
    draft: Checkpoint,
    target: Checkpoint,
    options: ModelOptions,
    limits: Limits,
    report: Report = silent,
    taps: tuple[int, ...] | None = None,
) -> Engine:
    """`taps` are layers to expose for labelling, in ascending order, in place of a pivot head."""
    _check_runtime(options)
    vocabulary = shared_vocabulary(draft, target)
    head = None
    if taps is None:
        path = _head_file(options, target)
        head = PivotHead.load(path, target) if path else None
        taps = () if head is None or head.layer is None else (head.layer,)
    loader = torch_loader if options.runtime == "torch" else compiled_loader
    draft_runner, target_runner = loader.load_runners(draft, target, options, taps, report)
    if head:
        head.to(target_runner.device)
    pair = Pair(target_runner, draft_runner, vocabulary, head, draft.random or target.random)
    engine = Engine(pair, options, limits)
    report("Warming up", 0, 1)
    _warm_up(engine)
    report("Warming up", 1, 1)
    return engine


def prepare(options: ModelOptions) -> ModelOptions:
    """Download and check the pair here, where the user sees it, for a server to load afterwards."""
    _check_runtime(options)
    choose_device(options.device)
    draft, target = open_pair(options)
    shared_vocabulary(draft, target)
    draft.fetch()
    target.fetch()
    head = _head_file(options, target)
    if head:
        PivotHead.load(head, target)
    chosen = {"draft": draft.name, "target": target.name, "pivot_head": head}
    return options.model_copy(update=chosen).anchored()


def labelling_layers(
    asked: list[int], target: Checkpoint, options: ModelOptions
) -> tuple[int, ...]:
    """The hidden states to keep with each label."""
    if options.engines and not asked:
        return _built_taps(options.engines)
    defaulted: list[int | None] = [*asked] or [None]
    return tuple(sorted(set(map(target.architecture.tap, defaulted))))


def _built_taps(engines: Path) -> tuple[int, ...]:
    layer = Manifest.read(engines / "target").hidden_layer
    return () if layer is None else (layer,)


def _head_file(options: ModelOptions, target: Checkpoint) -> Path | None:
    """The user's head, or else the one that ships for this target if the runtime can feed it."""
    if options.pivot_head:
        return options.pivot_head
    shipped = shipped_head(target)
    if shipped and options.engines:
        return (
            shipped
            if PivotHead.load(shipped, target).layer in _built_taps(options.engines)
            else None
        )
    return shipped


def _check_runtime(options: ModelOptions) -> None:
    if options.runtime == "torch" and options.engines:
        raise SetupError("--engines needs --runtime tensorrt, trtllm or onnx")
    if options.runtime != "torch" and not options.engines:
        raise SetupError(
            f"--runtime {options.runtime} needs --engines DIR, which draftgate-build makes"
        )


def _warm_up(engine: Engine) -> None:
    """Compile the common kernels now, and fail now if the models cannot run at all."""
    on_gpu = engine.pair.target.device.type == "cuda"
    prompt = [1] * min(64 if on_gpu else 2, engine.terms.context // 2)
    length = min(3 if on_gpu else 1, engine.terms.context - len(prompt))
    for k in (0, DEFAULT_DRAFT_TOKENS) if on_gpu else (DEFAULT_DRAFT_TOKENS,):
        engine.generate([prompt], {"num_draft_tokens": k, "max_tokens": length, "ignore_eos": True})
