"""Finds the transformers class for a config, and refuses the classes that cannot be served."""

import copy
from typing import Any

from transformers import CONFIG_MAPPING

from draftgate.base.errors import SetupError, quoted

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}


def read_config(written: dict[str, Any], name: str) -> Any:
    """Parses `written`, the content of config.json. A checkpoint's own code is never run."""
    family = written.get("model_type")
    if family == "mistral" and "layer_types" in written:  # as AutoConfig reads it
        return read_config(written | {"model_type": "ministral"}, name)
    if not isinstance(family, str) or family not in CONFIG_MAPPING:
        cause = (
            "needs remote code, which draftgate never runs"
            if "auto_map" in written
            else "this version of transformers does not know"
        )
        raise SetupError(f"{name} has the architecture {quoted(family)}, which {cause}")
    try:
        return CONFIG_MAPPING[family].from_dict(copy.deepcopy(written))
    except Exception as error:  # transformers' validators raise classes of their own
        raise SetupError(f"{name} has an invalid config.json: {error}") from error


def model_class(config: Any, name: str) -> Any:
    """Returns the model's class. Raises SetupError unless attention is all that mixes its tokens."""
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        MODEL_FOR_MASKED_LM_MAPPING,
    )

    mappings = MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    found = next((each[type(config)] for each in mappings if type(config) in each), None)
    text = config.get_text_config(decoder=True)
    others = set(getattr(text, "layer_types", None) or ()) - _ATTENTION
    if found is None or config.is_encoder_decoder or type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        cause = "is not a decoder-only language model"
    elif others or getattr(found, "_is_stateful", False):  # newer transformers lacks this flag
        layers = f" in its {min(others)} layers" if others else ""
        cause = f"keeps recurrent state{layers}, and a rejected draft cannot be taken out of that"
    elif not found._can_set_attn_implementation():
        cause = "does not use transformers' attention interface"
    else:
        return found
    raise SetupError(f"{name} has the architecture {quoted(config.model_type)}, which {cause}")
