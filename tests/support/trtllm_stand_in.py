"""A stand-in for TensorRT-LLM 1.2, over transformers. `install` copies this file in as the package.

It takes only arguments that the real one has, and copies its limits, the silent ones included.
docs/tensorrt-llm.md lists where they were read. Whatever the dtype, it computes in float32.

STAND_IN_EVENTS names a file for a record of calls. STAND_IN_FAULT names a step that fails.
"""

import argparse
import enum
import json
import os
import shutil
import sys
import sysconfig
import venv
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

REFUSED_TOKEN, SHORT_TOKEN, FATAL_TOKEN = 61, 62, 63  # as a prompt's first, each causes a failure
_MODULES = (
    "bindings",
    "bindings.executor",
    "mapping",
    "models",
    "models.automodel",
    "models.modeling_utils",
    "quantization",
    "quantization.mode",
)


def install(folder, version="1.2.1"):
    """Makes an environment that has the stand-in, and returns its interpreter."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin" / "python"
    if version:
        files = {
            packages / "tensorrt_llm/__init__.py": Path(__file__).read_text(),
            packages / "tensorrt_llm/bin/executorWorker": "",
            packages / f"tensorrt_llm-{version}.dist-info/METADATA": (
                f"Name: tensorrt_llm\nVersion: {version}\n"
            ),
            folder / "bin/trtllm-build": f"#!{python}\nimport tensorrt_llm\ntensorrt_llm.build()\n",
        }
        for path, text in files.items():
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        (folder / "bin/trtllm-build").chmod(0o755)
    return str(python)


def _event(kind, **facts):
    if path := os.environ.get("STAND_IN_EVENTS"):
        with open(path, "a") as file:
            print(json.dumps({"kind": kind} | facts), file=file)
    if os.environ.get("STAND_IN_FAULT") in (kind, f"{kind} {facts.get('role')}"):
        print("\n".join(f"chatter {line}" for line in range(500)), flush=True)
        raise RuntimeError(f"out of memory in {kind}")


def _read(path):
    return json.loads(Path(path).read_text())


# Conversion

QuantAlgo = enum.Enum("QuantAlgo", ["FP8"])


@dataclass
class QuantConfig:
    quant_algo: QuantAlgo | None = None


@dataclass
class Mapping:
    world_size: int = 1
    rank: int = 0
    _: KW_ONLY
    tp_size: int = 1

    def __post_init__(self):
        assert self.rank < self.world_size == self.tp_size


class _Model:
    def __init__(self, source, dtype, mapping, quant_config):
        self.mapping = mapping
        (self.weights,) = Path(source).glob("*.safetensors")
        model = _read(Path(source) / "config.json")
        assert "auto_map" not in model, "the real one would run the checkpoint's code"
        model.pop("rope_parameters", None)  # transformers 4 does not know it
        algorithm = quant_config.quant_algo and quant_config.quant_algo.name
        self.config = {"model": model, "dtype": dtype, "ranks": mapping.tp_size, "quant": algorithm}

    @classmethod
    def from_hugging_face(cls, hf_model_or_dir, dtype="auto", mapping=None, quant_config=None):
        assert quant_config.quant_algo is None, "FP8 needs calibration"
        _event("convert")
        return cls(hf_model_or_dir, dtype, mapping, quant_config)

    @classmethod
    def quantize(cls, hf_model_dir, output_dir, dtype="auto", mapping=None, quant_config=None):
        assert quant_config.quant_algo is QuantAlgo.FP8
        for rank in range(mapping.world_size):
            part = Mapping(mapping.world_size, rank, tp_size=mapping.tp_size)
            cls(hf_model_dir, dtype, part, quant_config).save_checkpoint(output_dir)

    def save_checkpoint(self, output_dir, save_config=True):
        shutil.copy(self.weights, Path(output_dir) / f"rank{self.mapping.rank}.safetensors")
        if save_config:
            (Path(output_dir) / "config.json").write_text(json.dumps(self.config))


class AutoModelForCausalLM:
    @staticmethod
    def get_trtllm_model_class(hf_model_or_dir, trust_remote_code=False):
        assert (Path(hf_model_or_dir) / "config.json").exists()
        return _Model


def build():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--checkpoint_dir", required=True)
    parser.add_argument("--output_dir", default="engine_outputs")
    parser.add_argument("--output_timing_cache", default="model.cache")
    for name in ("max_batch_size", "max_input_len", "max_seq_len", "max_num_tokens"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--max_draft_len", type=int, default=0)
    parser.add_argument("--kv_cache_type", choices=["continuous", "paged", "disabled"])
    parser.add_argument("--use_paged_context_fmha", choices=["enable", "disable"])
    parser.add_argument("--speculative_decoding_mode", choices=["draft_tokens_external"])
    parser.add_argument("--logits_dtype", choices=["float16", "float32"])
    parser.add_argument("--gemm_plugin", choices=["auto", "float16", "bfloat16", "disable"])
    flags = parser.parse_args()
    _event("build")
    if flags.speculative_decoding_mode:
        flags.max_seq_len += flags.max_draft_len
    source, out = Path(flags.checkpoint_dir), Path(flags.output_dir)
    config = _read(source / "config.json")
    out.mkdir(exist_ok=True)
    for rank in range(config["ranks"]):
        shutil.copy(source / f"rank{rank}.safetensors", out / f"rank{rank}.engine")
    (out / "config.json").write_text(json.dumps(config | {"flags": vars(flags)}))
    Path(flags.output_timing_cache).touch()


# The executor

ModelType = enum.Enum("ModelType", ["DECODER_ONLY"])
CommunicationMode = enum.Enum("CommunicationMode", ["LEADER", "ORCHESTRATOR"])


@dataclass(kw_only=True, slots=True)
class KvCacheConfig:
    enable_block_reuse: bool = True
    max_tokens: int | None = None


@dataclass(slots=True)
class OrchestratorConfig:
    is_orchestrator: bool = True
    worker_executable_path: str = ""


@dataclass(kw_only=True, slots=True)
class ParallelConfig:
    communication_mode: CommunicationMode = CommunicationMode.LEADER
    device_ids: list[int] | None = None
    orchestrator_config: OrchestratorConfig | None = None


@dataclass(kw_only=True, slots=True)
class ExecutorConfig:
    kv_cache_config: KvCacheConfig = field(default_factory=KvCacheConfig)
    enable_chunked_context: bool = False
    parallel_config: ParallelConfig = field(default_factory=ParallelConfig)
    gather_generation_logits: bool = False
    fail_fast_on_attention_window_too_large: bool = False


@dataclass(kw_only=True, slots=True)
class OutputConfig:
    return_generation_logits: bool = False
    exclude_input_from_output: bool = False


@dataclass(slots=True)
class ExternalDraftTokensConfig:
    tokens: list[int]

    def __post_init__(self):
        assert self.tokens


@dataclass(slots=True)
class Request:
    input_token_ids: list[int]
    max_tokens: int
    _: KW_ONLY
    output_config: OutputConfig = field(default_factory=OutputConfig)
    end_id: int | None = None
    external_draft_tokens_config: ExternalDraftTokensConfig | None = None
    cache_salt_id: int | None = None

    def __post_init__(self):
        assert self.input_token_ids
        assert self.max_tokens > 0


@dataclass
class Response:
    request_id: int
    _outcome: object

    def has_error(self):
        return isinstance(self._outcome, str)

    @property
    def error_msg(self):
        assert self.has_error()
        return self._outcome

    @property
    def result(self):
        assert not self.has_error()
        return SimpleNamespace(generation_logits=self._outcome)


class Executor:
    def __init__(self, model_path, model_type, executor_config):
        assert model_type is ModelType.DECODER_ONLY
        built = _read(model_path / "config.json")
        self._config, self._flags = executor_config, SimpleNamespace(**built["flags"])
        self._role, self._ranks = model_path.name, built["ranks"]
        cache, parallel = executor_config.kv_cache_config, executor_config.parallel_config
        assert cache.enable_block_reuse
        assert self._flags.use_paged_context_fmha == "enable"
        assert cache.max_tokens >= self._flags.max_seq_len
        assert len(parallel.device_ids) == self._ranks
        if self._ranks > 1:  # without mpirun, the world has one process
            assert parallel.communication_mode is CommunicationMode.ORCHESTRATOR
            assert Path(parallel.orchestrator_config.worker_executable_path).is_file()
        _event("load", role=self._role, devices=parallel.device_ids, tokens=cache.max_tokens)

        import transformers
        from safetensors.torch import load_file

        config = transformers.AutoConfig.for_model(**built["model"])
        self._model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
        self._model.load_state_dict(load_file(model_path / "rank0.engine"))
        self._ready, self._last_id = [], 0

    def enqueue_requests(self, requests):
        _event("enqueue", role=self._role, salts=[each.cache_salt_id for each in requests])
        ids = list(range(self._last_id + 1, self._last_id + 1 + len(requests)))
        self._last_id += len(requests)
        self._ready += map(Response, ids, map(self._answer, requests))
        return ids

    def await_responses(self, timeout=None):
        """One at a time and the last first, since no order is promised."""
        assert isinstance(timeout, timedelta)
        return [self._ready.pop()] if self._ready else []

    def shutdown(self):
        _event("shutdown", role=self._role)

    def _answer(self, request):
        """The logits, or an error message."""
        import torch

        flags, prompt = self._flags, request.input_token_ids
        external = request.external_draft_tokens_config
        drafts = external.tokens if external else []
        if prompt[0] == FATAL_TOKEN:
            print("an illegal memory access", flush=True)
            os._exit(9)
        if prompt[0] == REFUSED_TOKEN:
            return "the request was refused"
        longest = min(flags.max_seq_len - 1, flags.max_num_tokens)
        if len(prompt) > longest or len(drafts) > flags.max_draft_len:
            return "the prompt or the draft is too long"
        drafts = drafts[: longest - len(prompt)]
        room = flags.max_seq_len - len(prompt) - (len(drafts) or flags.max_draft_len)
        if self._config.enable_chunked_context:
            drafts = drafts[: -len(prompt) % 32]
        if not request.output_config.return_generation_logits:
            return None
        if not self._config.gather_generation_logits:
            return "gather_generation_logits is off"
        assert drafts or request.max_tokens == 1, "the stand-in does not generate"
        logits = self._model(torch.tensor([prompt + drafts])).logits[:, len(prompt) - 1 :]
        # Only the logits of what it would output are returned: accepted drafts, and one token more.
        kept = 1
        for draft, choice in zip(drafts, logits[0].argmax(-1).tolist(), strict=False):
            if draft != choice or draft == request.end_id:
                break
            kept += 1
        kept = 0 if prompt[0] == SHORT_TOKEN else min(kept, request.max_tokens, room)
        # The head is padded to a multiple of the ranks.
        logits = torch.nn.functional.pad(logits, (0, -logits.shape[-1] % self._ranks), value=1e4)
        return logits[:, :kept]


if __name__ == "tensorrt_llm":
    executor = sys.modules[__name__]
    sys.modules.update({f"{__name__}.{name}": executor for name in _MODULES})
