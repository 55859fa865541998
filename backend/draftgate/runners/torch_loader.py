"""Loads a pair into torch runners, and gives their caches the memory that is left."""

import ctypes
from functools import partial

import torch

from draftgate.base.errors import SetupError
from draftgate.base.options import ModelOptions, anchored_name
from draftgate.base.progress import Report
from draftgate.model.checkpoint import Checkpoint
from draftgate.model.cpu.loading import checked_kernels, load_decoder
from draftgate.model.decoder import Decoder
from draftgate.model.devices import choose_device, choose_dtype
from draftgate.model.ops import PAGE_SIZE, Ops, PlainOps
from draftgate.model.sharding import Shard
from draftgate.runners.job import LoadJob, capture_on
from draftgate.runners.kernel_choice import choose_ops
from draftgate.runners.memory import allocating_on, cache_tokens, warm_tokens
from draftgate.runners.parallel import Followers, ParallelRunner, rank_device, rank_runner
from draftgate.runners.protocol import Runner, Want
from draftgate.runners.torch_runner import TorchRunner

_REHEARSAL_TOKENS = 2 * PAGE_SIZE  # for the widest row that a graph is tried on

Loaded = tuple[Decoder, Ops]


def load_runners(job: LoadJob) -> tuple[Runner | None, Runner]:
    options, target = job.options, job.target
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device)
    context = options.max_model_len or target.architecture.context
    if context > target.architecture.context:
        raise SetupError(
            f"--max-model-len {context} is more than the {target.architecture.context} tokens "
            f"that {target.name} supports"
        )
    fused, ranks, followers = uses_gpu_kernels(options), options.tensor_parallel, None
    if options.experimental_kernels and not (fused and ranks == 1):
        raise SetupError("--experimental-kernels needs one CUDA device, and no --eager")
    if ranks > 1:
        choose_device(rank_device(device, ranks - 1))
        target = Shard(target, 0, ranks)
        target.fetch()
        followers = Followers(anchored_name(target.name), device, dtype, ranks, fused)

    with allocating_on(device):
        load = partial(_load, job, _cpu_kernels(job), device, dtype)
        small = load(job.draft, is_draft=True) if job.draft else None
        large = load(target, is_draft=False)
        token_bytes = sum(
            ops.new_cache(each.architecture, 1, each.final_norm).nbytes
            for each, ops in filter(None, (small, large))
        )

        def runner(loaded: Loaded, tokens: int, context: int) -> Runner:
            taps, want = (job.taps, Want.ALL) if loaded is large else ((), Want.LAST)
            context = min(context, loaded[0].architecture.context)
            warm = warm_tokens(options, token_bytes)
            return job.graphed(TorchRunner(*loaded, tokens, context, taps, warm), want)

        # A graph holds its cache's address. So the graphs are captured twice: first over a tiny
        # cache, to see how much memory they leave.
        graphed = (small, None if followers else large) if not options.kv_cache_tokens else ()
        rehearsal = [runner(each, _REHEARSAL_TOKENS, context) for each in graphed if each]
        tokens = _cache_size(job, cache_tokens(job, device, token_bytes), context)
        del rehearsal
        context = min(context, tokens)
        drafter = runner(small, tokens, context) if small else None
        if followers is None:
            return drafter, runner(large, tokens, context)
        own = rank_runner(*large, 0, followers.agree(tokens, context), job.taps)
        return drafter, ParallelRunner(own, followers)


def uses_gpu_kernels(options: ModelOptions) -> bool:
    on_gpu = options.runtime != "onnx" and choose_device(options.device).type == "cuda"
    return on_gpu and not options.eager


def _load(
    job: LoadJob,
    kernels: ctypes.CDLL | None,
    device: torch.device,
    dtype: torch.dtype,
    checkpoint: Checkpoint,
    is_draft: bool,
) -> Loaded:
    options, shape = job.options, checkpoint.architecture
    if kernels and not isinstance(checkpoint, Shard):
        quantize = options.quantization["quantize_draft" if is_draft else "quantize"]
        return load_decoder(checkpoint, kernels, quantize == "int8", job.report)
    on_layer = partial(job.report, f"Loading {checkpoint.name}", total=shape.layers)
    on_layer(0)
    decoder = Decoder.load(checkpoint, device, dtype, on_layer)
    if not uses_gpu_kernels(options):
        return decoder, PlainOps(shape.norm_eps)
    # A draft step waits on its launches. The target's waits on memory, where cuBLAS is hard to beat.
    race = capture_on(device) if is_draft else None
    return decoder, choose_ops(decoder, job.fallbacks, options.experimental_kernels, race)


def _cache_size(job: LoadJob, room: int, context: int) -> int:
    tokens = min(room, job.options.max_batch_size * (context + PAGE_SIZE))
    if tokens < (job.options.max_model_len or 2):
        raise SetupError(
            f"the KV cache has room for {tokens} tokens, too few for one request. "
            "Lower --max-model-len, raise --kv-cache-tokens, or free some memory."
        )
    return tokens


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


def _cpu_kernels(job: LoadJob) -> ctypes.CDLL | None:
    if not _against_cpu_kernels(job.options):
        with job.fallbacks.attempt("cpu_kernels"):
            return checked_kernels(job.report)
    return None
