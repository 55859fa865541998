"""A runner over TensorRT-LLM's executor, whose API has whole requests and no single forward passes.

Each pass is therefore a new request over the sequence's whole text. The executor's block reuse acts as
our KV cache, and its external draft tokens give logits at several positions. Only logits are used: the
executor's own sampling and acceptance never reach an answer.
"""

import itertools
import math

import torch

from draftgate.base.errors import SetupError
from draftgate.base.options import ModelOptions
from draftgate.base.progress import Report
from draftgate.model.devices import choose_device
from draftgate.runners.compiled import trtllm_library
from draftgate.runners.compiled.built import BuiltEngine
from draftgate.runners.compiled.trtllm_process import ExecutorProcess, ExecutorRow
from draftgate.runners.pages import CacheCapacity
from draftgate.runners.protocol import Batch, Output, ReturnLogits, Runner

_WORKING_BYTES = 10 * 2**30  # two executors' activations and CUDA contexts, and our verification
_BLOCK_TOKENS = 32  # trtllm-build's default


class TrtllmRunner:
    capturable = mixes_prefill = False

    def __init__(
        self,
        executor: ExecutorProcess,
        built: BuiltEngine,
        device: torch.device,
        options: ModelOptions,
    ) -> None:
        ranges = built.manifest.ranges
        context = min(options.max_model_len or ranges.max_model_len, ranges.max_model_len)
        pages = min(options.max_batch_size, ranges.max_batch_size)
        self.capacity = CacheCapacity(page_size=context, pages=pages, context=context)
        self.executor, self.device, self._built = executor, device, built
        self._sequences: dict[int, ExecutorRow] = {}  # each page's sequence, as last sent
        self._salts = itertools.count(1)

    def bytes_read(self, cached_tokens: int) -> int:
        """Counts the bytes that each GPU reads."""
        architecture, manifest = self._built.checkpoint.architecture, self._built.manifest
        weights = 0
        for name, shape in architecture.tensor_shapes().items():
            if architecture.tied_head or "embed_tokens" not in name:
                narrow = manifest.fp8 and name.endswith("_proj.weight")
                weights += math.prod(shape) * (1 if narrow else self._built.dtype.itemsize)
        return weights // manifest.tensor_parallel + cached_tokens * _token_bytes(self._built)

    def forward(self, batch: Batch, want: ReturnLogits) -> Output:
        width = {ReturnLogits.NONE: 0, ReturnLogits.LAST: 1}.get(want, batch.tokens.shape[1])
        columns = batch.pages[:, 0], batch.starts, batch.counts, batch.tokens
        rows = [
            self._extend(page, start, tokens[:count], min(count, width))
            for page, start, count, tokens in zip(*(each.tolist() for each in columns), strict=True)
            if count
        ]
        head_rows = self._built.checkpoint.architecture.vocab_size
        logits = torch.zeros(len(batch.tokens), width, head_rows, device=self.device)
        if rows:
            real = torch.arange(width, device=self.device) < batch.counts[:, None]
            logits[real] = self.executor.run(rows).to(self.device)
        return Output(logits)

    def _extend(self, page: int, start: int, tokens: list[int], wanted: int) -> ExecutorRow:
        # Each sequence gets its own cache salt. A runner does not know who may share a prefix, and the speed
        # of a shared prefix would tell one client what another had asked.
        earlier = self._sequences[page] if start else ExecutorRow([], 0, next(self._salts))
        self._sequences[page] = ExecutorRow(earlier.tokens[:start] + tokens, wanted, earlier.salt)
        return self._sequences[page]


def load_trtllm_runners(
    pair: list[BuiltEngine], options: ModelOptions, report: Report
) -> list[Runner]:
    """`pair` holds the draft's engine, if there is one, and then the target's."""
    installation = trtllm_library.installation()
    library = installation.library()
    device = choose_device(options.device)
    gpu = trtllm_library.inspect_gpu(device)
    for built in pair:
        built.check_platform(library, gpu.name)
        if (ranks := built.manifest.tensor_parallel) > gpu.onward:
            problem = f"needs {ranks} GPUs, and there are {gpu.onward} from {device} on"
            raise built.refusal(problem, tensor_parallel=gpu.onward)
    tokens = _cache_tokens(pair, options, gpu.free_bytes)

    runners: list[TrtllmRunner] = []
    try:
        for built in pair:
            report("Loading the engines", len(runners), len(pair))
            devices = [(device.index or 0) + rank for rank in range(built.manifest.tensor_parallel)]
            executor = ExecutorProcess(installation, built, devices, tokens)
            runners.append(TrtllmRunner(executor, built, device, options))
    except BaseException:
        for runner in runners:
            runner.executor.close()
        raise
    report("Loading the engines", len(pair), len(pair))
    return list(runners)


def _cache_tokens(pair: list[BuiltEngine], options: ModelOptions, free_bytes: int) -> int:
    """Tokens in each model's KV cache. By default the first executor would take 90% of the GPU."""
    ranges = pair[-1].manifest.ranges
    # An executor wants room for the longest sequence that it was built for, in whole blocks.
    blocks = math.ceil((ranges.max_model_len + ranges.verify_tokens) / _BLOCK_TOKENS)
    least = blocks * _BLOCK_TOKENS
    room = free_bytes - sum((each.folder / "rank0.engine").stat().st_size for each in pair)
    room -= min(_WORKING_BYTES, room // 2)
    # Blocks of finished sequences are never reused, so more than a full batch's would be waste.
    useful = (least + _BLOCK_TOKENS) * min(options.max_batch_size, ranges.max_batch_size)
    tokens = options.kv_cache_tokens or min(useful, max(0, room) // sum(map(_token_bytes, pair)))
    if tokens < least:
        raise SetupError(
            f"the engines need {least} tokens of KV cache, and there is room for {tokens}. Raise "
            "--kv-cache-tokens, free GPU memory, or rebuild with a lower --max-model-len."
        )
    return tokens


def _token_bytes(built: BuiltEngine) -> int:
    """KV cache bytes for one token on each GPU. Ranks beyond the number of KV heads hold copies."""
    architecture = built.checkpoint.architecture
    shares = min(built.manifest.tensor_parallel, architecture.kv_heads)
    return architecture.kv_values_per_token * built.dtype.itemsize // shares
