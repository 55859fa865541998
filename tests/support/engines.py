"""Builds engines, and makes subjects for the conformance suite."""

from draftgate.base.progress import silent
from draftgate_build.build import Build
from draftgate_build.options import BuildOptions
from tests.compiled.conformance import Subject
from tests.support import tiny

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
}
# A head size that TensorRT's fused attention takes, and for Qwen3 one that is not hidden / heads.
_WIDE = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.1}
ARCHITECTURES = {
    "llama": _WIDE
    | {"family": "llama", "rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
    "qwen2": _WIDE | {"family": "qwen2"},
    "qwen3": _WIDE | {"family": "qwen3", "head_dim": 64, "rope_parameters": YARN_ROPE},
    "mistral": _WIDE | {"family": "mistral"},
    "smollm3": _WIDE | {"family": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": 0},
    "biased": _WIDE | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
}


def build(folder, draft, target, force=False, **options):
    options = {"runtime": "onnx", "device": "cpu", "max_batch_size": 4} | options
    return Build(BuildOptions(draft=draft, target=target, **options), folder).run(silent, force)


def subject(folder, model, runtime, dtype="float32", device="cpu"):
    options = {"runtime": runtime, "dtype": dtype, "device": device}
    if runtime != "torch":
        build(folder / "engines", model, model, **options)
        options["engines"] = folder / "engines"
    head = tiny.save_head(folder / "head.safetensors", model)
    engine = tiny.engine(
        model, model, pivot_head=head, prefix_reuse=False, max_batch_size=4, **options
    )
    return Subject(engine, model, dtype, tap=1)
