"""One model's compiled engine on disk, and the checks that it must pass before it serves."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from draftgate.base.errors import SetupError
from draftgate.base.options import ModelOptions, anchored_name
from draftgate.model.checkpoint import Checkpoint
from draftgate.runners.compiled.manifest import LibraryVersion, Manifest
from draftgate.runners.probe import relative_error, run_probe
from draftgate.runners.protocol import Runner

# Limits on `relative_error`. Rounding stays well below them, and a wrong position or mask exceeds them.
_TOLERANCES = {"float32": 0.002, "float16": 0.05, "bfloat16": 0.2}
_FP8_TOLERANCE = 0.35


@dataclass(frozen=True)
class BuiltEngine:
    folder: Path  # ENGINES/draft or ENGINES/target
    manifest: Manifest
    checkpoint: Checkpoint

    @classmethod
    def open(cls, folder: Path, checkpoint: Checkpoint) -> Self:
        built = cls(folder, Manifest.read(folder), checkpoint)
        manifest = built.manifest
        if manifest.fingerprint != checkpoint.fingerprint:
            raise built.refusal(
                f"was built from {manifest.checkpoint} ({manifest.fingerprint}), "
                f"not from {checkpoint.name} ({checkpoint.fingerprint})",
                **{folder.name: anchored_name(checkpoint.name)},
            )
        if name := manifest.damaged_file(folder):
            raise built.refusal(f"has a damaged or missing {name}")
        return built

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.manifest.dtype)

    def refusal(self, problem: str, **changes: object) -> SetupError:
        command = self.manifest.rebuild_command(self.folder.parent, **changes)
        return SetupError(f"the engine in {self.folder} {problem}. Rebuild it: {command}")

    def check_options(self, options: ModelOptions, taps: tuple[int, ...]) -> None:
        """Checks the target's engine against the options. The draft's is never asked for more."""
        manifest = self.manifest
        # ONNX Runtime runs the graph that a TensorRT plan was compiled from.
        graph_of_a_plan = manifest.runtime == "tensorrt" and options.runtime == "onnx"
        if manifest.runtime != options.runtime and not graph_of_a_plan:
            problem = f"was built for the runtime {manifest.runtime}, not {options.runtime}"
            raise self.refusal(problem, runtime=options.runtime)
        if options.dtype not in ("auto", manifest.dtype):
            problem = f"was built in {manifest.dtype}, not {options.dtype}"
            raise self.refusal(problem, dtype=options.dtype)
        if (options.max_model_len or 0) > manifest.ranges.max_model_len:
            problem = f"takes {manifest.ranges.max_model_len} tokens, not {options.max_model_len}"
            raise self.refusal(problem, max_model_len=options.max_model_len)
        if taps and manifest.runtime == "trtllm":
            raise SetupError(
                "TensorRT-LLM's executor returns no hidden states, and this asks for one. "
                "For PAD on this runtime, train a head with `draftgate pivot train --features logits`."
            )
        if taps and taps != (manifest.hidden_layer,):
            wanted = " and ".join(map(str, taps))
            problem = f"returns the hidden layer {manifest.hidden_layer}, not {wanted}"
            raise self.refusal(problem, hidden_layer=taps[0])

    def check_platform(self, library: LibraryVersion, gpu: str | None) -> None:
        manifest = self.manifest
        if manifest.library != library:
            raise self.refusal(f"was built with {manifest.library}, and this is {library}")
        if manifest.gpu not in (None, gpu):
            problem = f"was built for {manifest.gpu}, and this machine has {gpu or 'no GPU'}"
            raise self.refusal(problem)

    def check_probe(self, runner: Runner) -> None:
        reference = self.manifest.reference
        probed = run_probe(runner, self.checkpoint.readable_ids)
        self._compare("logits", probed.logits, reference.logit_ids, reference.logits)
        if probed.hidden is not None:
            self._compare("hidden states", probed.hidden, reference.hidden_ids, reference.hidden)

    def _compare(
        self, what: str, values: Tensor, ids: list[int], expected: list[list[float]]
    ) -> None:
        """values: [positions, n]."""
        try:
            error = relative_error(values[:, ids], torch.tensor(expected))
        except (IndexError, RuntimeError, ValueError):
            problem = f"has a manifest whose reference {what} have the wrong shape"
            raise self.refusal(problem) from None
        tolerance = _FP8_TOLERANCE if self.manifest.fp8 else _TOLERANCES[self.manifest.dtype]
        if error > tolerance:
            raise self.refusal(
                f"failed its probe: its {what} are {error:.1%} away from the manifest's, "
                f"and {tolerance:.1%} is allowed",
                force=None,
            )


def describe_gpu(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"
