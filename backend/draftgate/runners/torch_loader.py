"""Loads a pair into torch runners, and gives their caches the memory that is left."""

import ctypes
import logging
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from draftgate.base.errors import SetupError, require_extra
from draftgate.base.options import ModelOptions, anchored_name
from draftgate.base.progress import Report
from draftgate.model.checkpoint import Checkpoint
from draftgate.model.cpu.loading import checked_kernels, load_decoder
from draftgate.model.decoder import Decoder
from draftgate.model.devices import choose_device, choose_dtype
from draftgate.model.ops import PAGE_SIZE, Ops, PlainOps
from draftgate.model.sharding import Shard
from draftgate.runners.memory import allocating_on, cache_tokens, warm_tokens
from draftgate.runners.parallel import Followers, ParallelRunner, rank_device, rank_runner
from draftgate.runners.probe import relative_error, run_probe
from draftgate.runners.protocol import Batch, Runner, Want
from draftgate.runners.torch_runner import TorchRunner

_KERNEL_TOLERANCE = 0.05
_LONG_CONTEXT = 136

_log = logging.getLogger(__name__)


def load_runners(
    draft: Checkpoint | None,
    target: Checkpoint,
    options: ModelOptions,
    taps: tuple[int, ...],
    report: Report,
) -> tuple[Runner | None, Runner]:
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device)
    context = options.max_model_len or target.architecture.context
    if context > target.architecture.context:
        raise SetupError(
            f"--max-model-len {context} is more than the {target.architecture.context} tokens "
            f"that {target.name} supports"
        )

    fused, ranks, followers = (
        device.type == "cuda" and not options.eager,
        options.tensor_parallel,
        None,
    )
    if options.experimental_kernels and not (fused and ranks == 1):
        raise SetupError("--experimental-kernels needs one CUDA device, and no --eager")
    kernels = _cpu_kernels(options, report)

    def load(checkpoint: Checkpoint, quantize: str) -> tuple[Decoder, Ops]:
        if kernels and not isinstance(checkpoint, Shard):
            return load_decoder(checkpoint, kernels, quantize == "int8", report)
        on_layer = partial(
            report, f"Loading {checkpoint.name}", total=checkpoint.architecture.layers
        )
        on_layer(0)
        decoder = Decoder.load(checkpoint, device, dtype, on_layer)
        return decoder, choose_ops(decoder, fused, options.experimental_kernels)

    if ranks > 1:
        choose_device(rank_device(device, ranks - 1))
        target = Shard(target, 0, ranks)
        target.fetch()
        followers = Followers(anchored_name(target.name), device, dtype, ranks, fused)

    with allocating_on(device):
        loaded = [load(draft, options.quantization["quantize_draft"])] if draft else []
        loaded.append(load(target, options.quantization["quantize"]))
        token_bytes = sum(
            ops.new_cache(each.architecture, 1, each.final_norm).nbytes for each, ops in loaded
        )
        warm = warm_tokens(options, token_bytes)
        tokens = min(
            cache_tokens(target, options, device, token_bytes),
            options.max_batch_size * (context + PAGE_SIZE),
        )
        if tokens < (options.max_model_len or 2):
            raise SetupError(
                f"the KV cache has room for {tokens} tokens, too few for one request. "
                "Lower --max-model-len, raise --kv-cache-tokens, or free some memory."
            )
        context = min(context, tokens)
        drafter = None
        if draft:
            drafter = TorchRunner(
                *loaded[0], tokens, min(context, draft.architecture.context), (), warm
            )
        if followers is None:
            return drafter, TorchRunner(*loaded[-1], tokens, context, taps, warm)
        own = rank_runner(*loaded[-1], 0, followers.agree(tokens, context), taps)
        return drafter, ParallelRunner(own, followers)


def check_quantization(options: ModelOptions, report: Report) -> None:
    """Raises SetupError, before any download, if what is asked for cannot be had here."""
    asked = [name for name, kind in options.quantization.items() if kind == "int8"]
    if not asked:
        return
    flag = f"--{asked[0].replace('_', '-')} int8"
    if options.quantize == "int8" and options.tensor_parallel > 1:
        raise SetupError(f"{flag} does not work with --tensor-parallel")
    if obstacle := _against_cpu_kernels(options):
        raise SetupError(f"{flag} does not work with {obstacle}")
    try:
        checked_kernels(report)
    except SetupError as error:
        raise SetupError(f"{flag} is not available: {error}") from error


def _against_cpu_kernels(options: ModelOptions) -> str | None:
    if options.runtime != "torch":
        return f"--runtime {options.runtime}"
    if choose_device(options.device).type != "cpu":
        return "CUDA. Leave it out, or add --device cpu"
    if options.dtype not in ("auto", "float32"):
        return f"--dtype {options.dtype}"
    return "--eager" if options.eager else None


def _cpu_kernels(options: ModelOptions, report: Report) -> ctypes.CDLL | None:
    if _against_cpu_kernels(options):
        return None
    try:
        return checked_kernels(report)
    except SetupError as error:
        _log.warning("running on torch's slower operators, as with --eager: %s", error)
        return None


def choose_ops(decoder: Decoder, fused: bool, folded: bool = False) -> Ops:
    """Fused kernels serve only after they match plain torch on this device and these weights."""
    plain = PlainOps(decoder.architecture.norm_eps)
    if not fused:
        return plain
    require_extra("cuda", "triton")
    from draftgate.model.folded import FoldedOps
    from draftgate.model.fused import FusedOps

    kernels = (FoldedOps if folded else FusedOps)(decoder.architecture.norm_eps)
    # Two layers exercise every kernel, and leave rounding no depth to grow in.
    layers = list(decoder.layers)[:2]
    shape = replace(decoder.architecture, layers=len(layers))
    shallow = replace(decoder, architecture=shape, layers=layers)
    found, expected = (_exercise(shallow, ops) for ops in (kernels, plain))
    if (error := relative_error(found, expected)) > _KERNEL_TOLERANCE:
        raise SetupError(
            f"the fused kernels' logits are {error:.0%} away from plain torch's on this device. "
            + ("Leave out --experimental-kernels." if folded else "Start with --eager instead.")
        )
    return kernels


@torch.inference_mode()
def _exercise(decoder: Decoder, ops: Ops) -> Tensor:
    """Logits from the probe, and from a step whose attention spans several blocks of keys."""
    vocab_size = len(decoder.embedding)
    runner = TorchRunner(decoder, ops, _LONG_CONTEXT, _LONG_CONTEXT)
    probed = run_probe(runner, vocab_size).logits
    tokens = torch.arange(_LONG_CONTEXT, device=runner.device)[None] * 7 % vocab_size
    pages = torch.arange(runner.capacity.pages, device=runner.device)[None]
    start, most, one = (tokens.new_full([1], each) for each in (0, _LONG_CONTEXT - 1, 1))
    runner.forward(Batch(tokens[:, :-1], start, most, pages), Want.NONE)
    stepped = runner.forward(Batch(tokens[:, -1:], most, one, pages), Want.LAST).logits
    return torch.cat([probed, stepped[0].float().cpu()])
