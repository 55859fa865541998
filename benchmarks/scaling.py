"""Measures the engine's own time and memory at ten times the usual prompt, output and queue.

The models are replaced by a table, because attention is quadratic by nature and would hide the rest:
scheduling, verification, detokenizing and stop matching. The tokenizer is real.
"""

import time
import tracemalloc

import torch

from draftgate.assembly.pairing import shared_vocabulary
from draftgate.base.options import Limits, ModelOptions
from draftgate.engine.core import Engine, Pair
from draftgate.model.stored import open_checkpoint
from draftgate.runners.pages import CacheCapacity
from draftgate.runners.protocol import Batch, Output, ReturnLogits

# Each is (requests, prompt tokens, output tokens).
CASES = {
    "prompt": [(8, 2_000, 8), (8, 20_000, 8)],
    "output": [(1, 8, 2_000), (1, 8, 20_000)],
    "queue": [(256, 8, 32), (2_560, 8, 32)],
}
SETTINGS = {"end_id": -1, "stop_words": [f" w{n} w{n} w{n}" for n in range(300, 332)]}


class Table:
    device = torch.device("cpu")
    capacity = CacheCapacity(page_size=16, pages=1 << 14, context=1 << 15)
    capturable = mixes_prefill = False

    def __init__(self, size: int) -> None:
        self._logits = torch.eye(size).roll(1, 1)  # each token is followed by the next id

    def forward(self, batch: Batch, want: ReturnLogits) -> Output:
        if want is ReturnLogits.ALL:
            return Output(self._logits[batch.tokens])
        last = (batch.counts[:, None] - 1).clamp(min=0)
        return Output(self._logits[batch.tokens.gather(1, last)])

    def bytes_read(self, cached_tokens: int) -> int:
        return self._logits.nbytes


def main() -> None:
    checkpoint = open_checkpoint("toy-target")
    vocabulary = shared_vocabulary(checkpoint, checkpoint)
    pair = Pair(Table(vocabulary.size), Table(vocabulary.size), vocabulary)

    def run(requests: int, prompt: int, output: int) -> float:
        engine = Engine(pair, ModelOptions(), Limits(max_queue=requests))
        began = time.perf_counter()
        settings = SETTINGS | {"max_tokens": output}
        for n in range(requests):
            engine.submit([n % 1000] * prompt, settings, lambda update: update.result())
        while engine.busy:
            engine.step()
        return time.perf_counter() - began

    print("| Grows | Requests | Prompt | Output | Seconds | Peak MiB |")
    for name, sizes in CASES.items():
        for size in sizes:
            seconds = run(*size)
            tracemalloc.start()
            run(*size)
            peak = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            counts = " | ".join(f"{each:,}" for each in size)
            print(f"| {name} | {counts} | {seconds:.2f} | {peak:.1f} |")


if __name__ == "__main__":
    main()
