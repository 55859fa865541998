"""A rank other than 0: it repeats every pass of the target on its own share. See `parallel.py`."""

import json
import sys
from dataclasses import replace

import torch

from draftgate.base.errors import DraftgateError
from draftgate.model.decoder import Decoder
from draftgate.model.devices import choose_device
from draftgate.model.sharding import Shard
from draftgate.model.stored import open_checkpoint
from draftgate.runners.memory import allocating_on
from draftgate.runners.parallel import rank_runner
from draftgate.runners.protocol import Batch, Want
from draftgate.runners.torch_loader import choose_ops


@torch.inference_mode()
def follow(model: str, device_name: str, dtype: str, rank: int, ranks: int, fused: bool) -> None:
    try:
        device = choose_device(device_name)
        with allocating_on(device):
            decoder = Decoder.load(
                Shard(open_checkpoint(model), rank, ranks), device, getattr(torch, dtype)
            )
            ops = choose_ops(decoder, fused)
    except DraftgateError as error:
        print(error, flush=True)
        return
    print("ready", flush=True)
    messages = map(json.loads, sys.stdin)
    if plan := next(messages, None):
        # Only rank 0 needs logits, but what it wants decides which tokens enter the last sums.
        runner = rank_runner(replace(decoder, head=lambda states: states), ops, rank, plan)
        for want, *lists in messages:
            tokens, starts, counts, pages = (torch.tensor(each, device=device) for each in lists)
            runner.forward(Batch(tokens, starts, counts, pages), Want[want])


if __name__ == "__main__":
    follow(*json.loads(sys.argv[1]))
