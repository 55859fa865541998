"""What to build. These are the flags of `draftgate-build`."""

from typing import Any, Literal

from pydantic import Field

from draftgate.base.schema import Schema


class BuildOptions(Schema):
    draft: str | None = Field(
        None, description="Draft model: hub name, folder or named shape; or none."
    )
    target: str | None = Field(None, description="Target model: hub name, folder or named shape.")
    revision: str | None = Field(None, description="The target's hub commit, tag or branch.")
    draft_revision: str | None = Field(None, description="The same for the draft.")
    runtime: Literal["tensorrt", "trtllm", "onnx"] | None = Field(
        None, description="Default: tensorrt. onnx writes the graphs and compiles nothing."
    )
    device: str = Field("auto", description="The GPU to build for: cuda, cuda:N, or auto.")
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = Field(
        "auto", description="auto is bfloat16, or float32 for onnx."
    )
    max_batch_size: int = Field(32, ge=1, le=1024, description="The most requests in one pass.")
    max_model_len: int | None = Field(
        None, ge=24, description="Context in tokens. Default: 4096, or the target's if it is less."
    )
    hidden_layer: int | None = Field(
        None, description="The target's hidden state for PAD. Default: four fifths of the way up."
    )
    tensor_parallel: int | None = Field(None, ge=1, description="trtllm: GPUs for the target.")
    fp8: bool = Field(False, description="trtllm: quantize the target to FP8.")

    def arguments(self) -> list[str]:
        """Return these options as command-line arguments."""
        given = self.model_dump(exclude_defaults=True)
        flags = {f"--{name.replace('_', '-')}": value for name, value in given.items()}
        return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]


_QWEN, _LLAMA = "Qwen/Qwen3-0.6B", "meta-llama/Llama-3.2-1B-Instruct"

# The pairs of the SecureSD and PAD papers, each for GPUs of 80 GB.
RECIPES: dict[str, dict[str, Any]] = {
    "qwen3-8b": {"draft": _QWEN, "target": "Qwen/Qwen3-8B"},
    "qwen3-32b": {"draft": _QWEN, "target": "Qwen/Qwen3-32B", "max_model_len": 2048},
    "llama-3.1-8b": {"draft": _LLAMA, "target": "meta-llama/Llama-3.1-8B-Instruct"},
    # 141 GB of weights outgrow one GPU, and only TensorRT-LLM spreads an engine over several.
    "llama-3.3-70b": {
        "draft": _LLAMA,
        "target": "meta-llama/Llama-3.3-70B-Instruct",
        "runtime": "trtllm",
        "tensor_parallel": 4,
    },
}
