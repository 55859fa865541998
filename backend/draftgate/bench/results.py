"""What `bench --json` prints. Fields are added within a version, and never changed."""

from typing import Literal

from pydantic import BaseModel


class StepCost(BaseModel):
    name: str
    batch_size: int
    milliseconds: float
    floor_milliseconds: float  # the bytes that it must read, over the measured bandwidth


class Run(BaseModel):
    name: str
    batch_size: int
    tokens: int
    seconds: float  # wall clock, prefill included
    speedup: float  # tokens a second, over our target alone at the same batch size
    same_ids: bool | None = None  # as our target alone, for runs that ought to be
    acceptance_rate: float | None = None
    tokens_per_round: float | None = None
    round_milliseconds: float | None = None  # the median engine step, host included


class Results(BaseModel):
    format: Literal["bench"] = "bench"
    version: int = 1
    draft: str
    target: str
    hardware: str
    runtime: str
    dtype: str
    torch: str
    synthetic_acceptance: bool
    num_draft_tokens: int
    context: int
    bandwidth_gb_per_s: float
    steps: list[StepCost]
    runs: list[Run]
