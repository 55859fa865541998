"""Tensor parallelism for the target. The engine's process is rank 0, and starts the others.

They are sent each pass through a pipe, so they wait without a time limit and end when it closes.
Only the two sums in each layer go through torch.distributed.
"""

import json
import os
import subprocess
import sys
import tempfile
import weakref
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from draftgate.base.errors import GenerationError, SetupError
from draftgate.model.decoder import Decoder
from draftgate.model.linear import Linear
from draftgate.model.ops import Ops
from draftgate.runners.protocol import Batch, Output, ReturnLogits
from draftgate.runners.torch_runner import StateSink, TorchRunner

_PATIENCE = timedelta(minutes=2)


def rank_device(first: torch.device, rank: int) -> str:
    return "cpu" if first.type == "cpu" else f"cuda:{first.index + rank}"


def rank_runner(
    decoder: Decoder,
    ops: Ops,
    rank: int,
    plan: dict[str, Any],
    taps: tuple[int, ...] = (),
    sink: StateSink | None = None,
) -> TorchRunner:
    """Joins the group, and so waits for every other rank."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")
    distributed: Any = torch.distributed  # its type stubs lack these constructors
    store, ranks = distributed.FileStore(plan["store"], plan["ranks"]), plan["ranks"]
    if decoder.final_norm.is_cuda:
        group = distributed.ProcessGroupNCCL(
            store, rank, ranks, distributed.ProcessGroupNCCL.Options()
        )
    else:
        group = distributed.ProcessGroupGloo(store, rank, ranks, _PATIENCE)

    def summed(product: Linear) -> Linear:
        def over_ranks(inputs: Tensor) -> Tensor:
            term = product(inputs)
            group.allreduce([term]).wait()
            return term

        return over_ranks

    layers = [
        replace(each, attention_out=summed(each.attention_out), down=summed(each.down))
        for each in decoder.layers
    ]
    sizes = plan["cache_tokens"], plan["context"]
    runner = TorchRunner(replace(decoder, layers=layers), ops, *sizes, taps, sink=sink)
    runner.capturable = False  # the ranks would have to capture and replay in step
    return runner


class WorkerRanks:
    """The other ranks' processes, which load their shares while rank 0 loads its own."""

    def __init__(
        self, model: str, device: torch.device, dtype: torch.dtype, ranks: int, fused: bool
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="draftgate-ranks-")
        self._processes: list[subprocess.Popen[str]] = []
        self.close = weakref.finalize(self, _stop, self._processes, self._folder)
        self._ranks = ranks
        for rank in range(1, ranks):
            task = [
                model,
                rank_device(device, rank),
                str(dtype).removeprefix("torch."),
                rank,
                ranks,
                fused,
            ]
            command = [sys.executable, "-m", "draftgate.runners.worker_rank", json.dumps(task)]
            pipe = subprocess.PIPE
            self._processes.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))

    def start_group(self, cache_tokens: int, context: int) -> dict[str, Any]:
        """Wait until all have loaded, then give them the plan that `rank_runner` takes."""
        for rank, process in enumerate(self._processes, 1):
            answer = process.stdout.readline().strip() if process.stdout else ""
            if answer != "ready":
                raise SetupError(
                    f"rank {rank} could not load its share: {answer or 'its log gives the reason'}"
                )
        store = str(Path(self._folder.name, "store"))
        plan = {
            "store": store,
            "ranks": self._ranks,
            "cache_tokens": cache_tokens,
            "context": context,
        }
        self.send(plan)
        return plan

    def send(self, message: Any) -> None:
        line = json.dumps(message)
        try:
            for process in self._processes:
                print(line, file=process.stdin, flush=True)
        except (OSError, ValueError) as error:
            raise GenerationError(
                "another rank of the target has stopped; restart the server"
            ) from error


def _stop(
    processes: list["subprocess.Popen[str]"], folder: "tempfile.TemporaryDirectory[str]"
) -> None:
    for process in processes:
        process.kill()
        process.communicate()
    folder.cleanup()


class ParallelRunner:
    capturable = mixes_prefill = False

    def __init__(self, own: TorchRunner, workers: WorkerRanks) -> None:
        self.device, self.capacity, self.bytes_read = own.device, own.capacity, own.bytes_read
        self._own, self.workers = own, workers

    def forward(self, batch: Batch, want: ReturnLogits) -> Output:
        tensors = batch.tokens, batch.starts, batch.counts, batch.pages
        self.workers.send([want.name, *(each.tolist() for each in tensors)])
        try:
            return self._own.forward(batch, want)
        except BaseException:
            # The others are now part-way through this pass, and would add its terms to the next.
            self.workers.close()
            raise
