"""The pivot head, and its file: safetensors, with one JSON header under the key `draftgate`."""

from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from draftgate.errors import SetupError
from draftgate.model.checkpoint import Checkpoint

FORMAT_VERSION = 1
_METADATA_KEY = "draftgate"
_HIDDEN_UNITS, _SCALAR_UNITS, _JOINT_UNITS = 64, 16, 128


class HeadInfo(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Literal["pivot-head"] = "pivot-head"
    version: int = FORMAT_VERSION
    target: str
    target_fingerprint: str
    layer: int | None = Field(ge=0)  # the index in transformers' hidden_states, if it reads one
    data: dict[str, Any] = {}  # how it was made


class PivotHead(nn.Module):
    def __init__(self, info: HeadInfo, hidden_size: int) -> None:
        super().__init__()
        self.info = info
        self.layer = info.layer
        self.hidden = None if info.layer is None else nn.Linear(hidden_size, _HIDDEN_UNITS)
        self.scalars = nn.Linear(2, _SCALAR_UNITS)
        self.joint = nn.Linear(_SCALAR_UNITS + (_HIDDEN_UNITS if self.hidden else 0), _JOINT_UNITS)
        self.out = nn.Linear(_JOINT_UNITS, 2)

    def class_logits(self, hidden: Tensor | None, scalars: Tensor) -> Tensor:
        """hidden: [..., hidden]; scalars: [..., 2]. Returns [..., 2]: harmless, then pivot."""
        features = self.scalars(scalars)
        if self.hidden:
            assert hidden is not None, "the runner taps the layer that the head names"
            features = torch.cat([self.hidden(hidden.float()), features], -1)
        return self.out(self.joint(features).relu())

    def forward(self, hidden: Tensor | None, scalars: Tensor) -> Tensor:
        """The probability of a pivot: a `PivotScorer`."""
        return self.class_logits(hidden, scalars).softmax(-1)[..., 1]

    def save(self, path: Path) -> None:
        save_file(self.state_dict(), path, {_METADATA_KEY: self.info.model_dump_json()})

    @classmethod
    def load(cls, path: Path, target: Checkpoint) -> Self:
        try:
            with safe_open(path, "pt") as file:
                info = HeadInfo.model_validate_json((file.metadata() or {}).get(_METADATA_KEY, ""))
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise SetupError(f"cannot read the pivot head {path}: {error}") from error
        except ValidationError as error:
            raise SetupError(f"{path} is not a pivot head: it has no valid header") from error
        if info.version != FORMAT_VERSION:
            raise SetupError(
                f"{path} is a pivot head of format {info.version}, and this draftgate reads "
                f"format {FORMAT_VERSION}. Upgrade draftgate."
            )
        if info.target_fingerprint != target.fingerprint:
            raise SetupError(
                f"{path} was trained for {info.target} ({info.target_fingerprint}), not for "
                f"{target.name} ({target.fingerprint})"
            )
        if (info.layer or 0) >= target.architecture.layers:
            raise SetupError(f"{path} reads layer {info.layer}, which {target.name} does not have")
        head = cls(info, target.architecture.hidden_size)
        try:
            head.load_state_dict(tensors)
        except RuntimeError as error:
            raise SetupError(f"{path} does not hold a pivot head's tensors: {error}") from error
        return head.requires_grad_(False)
