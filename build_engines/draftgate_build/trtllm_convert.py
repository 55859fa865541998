"""Converts a Hugging Face checkpoint to TensorRT-LLM's format.

This script runs in that library's own interpreter, and draftgate never imports it. It exists because
the library's converters are examples in its repository, and are not in its wheel.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any


def stage(source: Path, staged: Path) -> None:
    """Link the checkpoint into `staged`, in the form that transformers 4 reads."""
    index = source / "model.safetensors.index.json"
    shards = set(_read(index).get("weight_map", {}).values()) if index.exists() else set()
    # The library reads every safetensors file that it finds, so link only the current shards.
    weights = list(source.glob("model*.safetensors"))
    weights = [path for path in weights if path.name in shards] or weights
    small = (
        path for kind in ("json", "jinja", "txt", "model") for path in source.glob(f"*.{kind}")
    )
    for path in (*weights, *small):
        if path.name in ("config.json", "tokenizer_config.json"):
            (staged / path.name).write_text(json.dumps(_downgraded(_read(path))))
        else:
            (staged / path.name).symlink_to(path.resolve())


def _downgraded(config: dict[str, Any]) -> dict[str, Any]:
    config.pop("auto_map", None)  # the library would run a checkpoint's code, which we never do
    # transformers 4 ignores rope_parameters, and would silently use its default RoPE.
    if rope := config.pop("rope_parameters", None):
        if "rope_theta" in rope:
            config["rope_theta"] = rope.pop("rope_theta")
        config["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return config


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def convert(model: Path, out: Path, dtype: str, ranks: int, fp8: bool) -> None:
    from tensorrt_llm.mapping import Mapping
    from tensorrt_llm.models.automodel import AutoModelForCausalLM
    from tensorrt_llm.models.modeling_utils import QuantConfig
    from tensorrt_llm.quantization.mode import QuantAlgo

    family = AutoModelForCausalLM.get_trtllm_model_class(model)
    out.mkdir(parents=True, exist_ok=True)
    if fp8:  # one call calibrates and writes every rank
        mapping = Mapping(world_size=ranks, tp_size=ranks)
        quantization = QuantConfig(quant_algo=QuantAlgo.FP8)
        family.quantize(str(model), str(out), dtype, mapping=mapping, quant_config=quantization)
        return
    for rank in range(ranks):
        mapping = Mapping(world_size=ranks, rank=rank, tp_size=ranks)
        part = family.from_hugging_face(
            str(model), dtype, mapping=mapping, quant_config=QuantConfig()
        )
        part.save_checkpoint(str(out), save_config=rank == 0)
        del part  # free this rank's weights before the next are loaded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--fp8", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as staged:
        stage(given.model, Path(staged))
        convert(Path(staged), given.out, given.dtype, given.tensor_parallel, given.fp8)


if __name__ == "__main__":
    main()
