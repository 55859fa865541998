"""Opens a pair of engines, checks them against their manifests, and probes them."""

import torch
from torch import Tensor

from draftgate.base.errors import SetupError
from draftgate.base.progress import Report
from draftgate.model.devices import choose_device
from draftgate.model.weights import Weights
from draftgate.runners.compiled.built import BuiltEngine
from draftgate.runners.compiled.interface import GraphSession, cache_cells
from draftgate.runners.compiled.onnx_session import OnnxSession
from draftgate.runners.compiled.slots import SlotRunner
from draftgate.runners.compiled.tensorrt_session import TensorRTSession
from draftgate.runners.job import LoadJob, Runners
from draftgate.runners.memory import allocating_on, cache_tokens
from draftgate.runners.probe import PROBE_LENGTH
from draftgate.runners.protocol import ReturnLogits, Runner


def load_runners(job: LoadJob) -> Runners:
    draft, target, options, report = job.draft, job.target, job.options, job.report
    assert options.engines is not None
    pair = [BuiltEngine.open(options.engines / "draft", draft)] if draft else []
    pair.append(BuiltEngine.open(options.engines / "target", target))
    pair[-1].check_options(options, job.taps)
    if pair[0].manifest.runtime != pair[-1].manifest.runtime:
        raise pair[-1].refusal("is for another runtime than the draft's beside it")
    if (options.max_model_len or PROBE_LENGTH) < PROBE_LENGTH:
        raise SetupError(f"--max-model-len must be at least {PROBE_LENGTH}, which the probe needs")

    if options.runtime == "trtllm":
        from draftgate.runners.compiled.trtllm import load_trtllm_runners

        runners = load_trtllm_runners(pair, options, report)
    else:
        runners = _slot_runners(pair, job)
    for done, (built, runner) in enumerate(zip(pair, runners, strict=True)):
        report("Probing the engines", done, len(pair))
        built.check_probe(runner)
    report("Probing the engines", len(pair), len(pair))
    return Runners(runners[0] if draft else None, runners[-1])


def _slot_runners(pair: list[BuiltEngine], job: LoadJob) -> list[Runner]:
    """`pair` holds the draft's engine, if there is one, and then the target's."""
    options = job.options
    on_cpu = options.runtime == "onnx"
    if on_cpu and options.device not in ("auto", "cpu"):
        raise SetupError("--runtime onnx runs on the CPU only; leave --device out")
    device = choose_device("cpu" if on_cpu else options.device)
    target = pair[-1]
    with allocating_on(device):
        sessions: list[GraphSession] = [
            OnnxSession(each) if on_cpu else TensorRTSession(each, device, job.fallbacks)
            for each in pair
        ]
        weights = [_load_weights(each, device, job.report) for each in pair]
        ranges = target.manifest.ranges
        values = sum(each.checkpoint.architecture.kv_values_per_token for each in pair)
        tokens = cache_tokens(job, device, values * target.dtype.itemsize)
        if tokens < cache_cells(ranges):
            problem = f"needs {cache_cells(ranges)} cached tokens a request; memory holds {tokens}"
            raise target.refusal(problem, max_model_len=max(PROBE_LENGTH, tokens // 2))
        slots = min(options.max_batch_size, tokens // cache_cells(ranges))
        context = options.max_model_len or ranges.max_model_len
        runners = []
        for built, session, tensors in zip(pair, sessions, weights, strict=True):
            runner = SlotRunner(
                session,
                built.checkpoint.architecture,
                built.manifest,
                tensors,
                min(slots, built.manifest.ranges.max_batch_size),
                min(context, built.manifest.ranges.max_model_len),
                tapped=bool(job.taps) and built is target,
            )
            want = ReturnLogits.ALL if built is target else ReturnLogits.LAST
            runners.append(job.graphed(runner, want))
        return runners


def _load_weights(built: BuiltEngine, device: torch.device, report: Report) -> dict[str, Tensor]:
    source = Weights(built.checkpoint, device)
    weights = {}
    for name, tensor in source.items():
        weights[name] = tensor.to(built.dtype)
        report(f"Loading {built.checkpoint.name}", len(weights), len(source))
    return weights
