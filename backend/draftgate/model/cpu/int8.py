"""Quantises a checkpoint to int8, calibrating on a built-in text, and caches the result on disk."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear

from draftgate.base.errors import SetupError
from draftgate.base.files import cache_folder
from draftgate.base.headers import Header
from draftgate.base.options import anchored_name
from draftgate.base.tensorfile import read_tensors, write_tensors
from draftgate.model.checkpoint import Checkpoint
from draftgate.model.cpu.matrix import GROUP, Int8Matrix
from draftgate.model.cpu.quantize import ROWS_AT_ONCE, quantize
from draftgate.model.decoder import Decoder
from draftgate.model.linear import Linear
from draftgate.model.ops import PAGE_SIZE, BatchLayout, PlainOps
from draftgate.model.weights import Weights, matrix_shapes

QUANTIZER_VERSION = 1  # raise this when the same weights would be quantised differently

_SAMPLE = Path(__file__).with_name("sample.txt")
_MOST_SAMPLE_TOKENS = 320

Take = Callable[[str, Int8Matrix], None]
Shapes = Mapping[str, tuple[int, ...]]

_log = logging.getLogger(__name__)


class _Stamp(Header):
    format: str = "int8-cache"
    version: int = QUANTIZER_VERSION
    revision: str


def quantized_matrices(checkpoint: Checkpoint, take: Take) -> None:
    """Passes each int8 matrix to `take` as it is read or made, so only one is held at a time."""
    shapes = matrix_shapes(checkpoint.architecture)
    cached_matrices(checkpoint, shapes, partial(_quantize_all, checkpoint), take)


def cached_matrices(
    checkpoint: Checkpoint, shapes: Shapes, quantize_all: Callable[[Take], None], take: Take
) -> None:
    """Passes each matrix to `take` once. `quantize_all` runs only if some are not on disk."""
    if checkpoint.revision is None:
        quantize_all(take)
        return
    # The folder depends on the model's name, so that updated weights replace the old cache entry.
    place = hashlib.sha256(anchored_name(checkpoint.name).encode(errors="replace")).hexdigest()
    folder, stamp = cache_folder() / "int8" / place[:16], _Stamp(revision=checkpoint.revision)
    missing = set()
    for name, shape in shapes.items():
        if kept := _read(folder / f"{name}.safetensors", stamp, shape):
            take(name, kept)
        else:
            missing.add(name)
    writable = True

    def keep(name: str, matrix: Int8Matrix) -> None:
        nonlocal writable
        if name not in missing:
            return
        take(name, matrix)
        try:
            if writable:
                write_tensors(folder / f"{name}.safetensors", stamp, matrix._asdict())
        except SetupError as error:
            _log.warning("%s will be quantised again at the next start: %s", checkpoint.name, error)
            writable = False

    if missing:
        quantize_all(keep)


def _read(path: Path, stamp: _Stamp, shape: tuple[int, ...]) -> Int8Matrix | None:
    """Returns None if the file is absent, damaged or outdated. The kernels rely on this shape check."""
    try:
        found, tensors = read_tensors(path, _Stamp)
    except SetupError:
        return None
    outputs, inputs = shape[0], shape[1] + -shape[1] % GROUP
    expected = {
        "weights": ((outputs, inputs), torch.int8),
        "scales": ((outputs,), torch.float32),
        "smoothing": ((inputs,), torch.float32),
    }
    sound = {name: (each.shape, each.dtype) for name, each in tensors.items()} == expected
    return Int8Matrix(**tensors) if sound and found == stamp else None


@torch.no_grad()
def _quantize_all(checkpoint: Checkpoint, take: Take) -> None:
    """Runs the calibration text through the exact model, and quantises each matrix on its inputs."""
    weights = Weights(checkpoint, torch.device("cpu"))

    def observed(name: str) -> tuple[Linear, int]:
        def product(inputs: Tensor) -> Tensor:
            weight, bias = weights.product(name)
            take(name, quantize(weight, inputs))
            # The logits are not needed, so the output head is quantised but not run.
            return inputs if name == "head" else exact_product(inputs, weight, bias)

        return product, 0

    shape = checkpoint.architecture
    tokens = sample_tokens(checkpoint)
    decoder = Decoder.of(weights, torch.float32, observed)
    ops, count, pages = PlainOps(shape.norm_eps), len(tokens), -(-len(tokens) // PAGE_SIZE)
    zero, length = torch.tensor([[0], [count]])
    layout = BatchLayout(shape.rope_table(count), zero, length, torch.arange(pages)[None], count)
    cache = ops.new_cache(shape, pages * PAGE_SIZE, decoder.final_norm)
    with torch.autocast("cpu", enabled=False):
        decoder.head(decoder(tokens, layout, cache, ops, taps=())[0])


def exact_product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """inputs: [tokens, inputs] float32; weight: [outputs, inputs], of any float; bias: [outputs]."""
    parts = [linear(inputs, rows.float()) for rows in weight.split(ROWS_AT_ONCE)]
    return torch.cat(parts, 1) + (0 if bias is None else bias)


def sample_tokens(checkpoint: Checkpoint) -> Tensor:
    """Returns [tokens], the calibration text. It is a chat if possible, to include control tokens."""
    tokenizer, text = checkpoint.tokenizer, _SAMPLE.read_text("utf-8")
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": "Write me some short samples."}]
        text = (
            tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) + text
        )
    ids = tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)
    return torch.tensor(ids[: min(_MOST_SAMPLE_TOKENS, checkpoint.dims.windowless_context)])
