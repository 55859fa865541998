"""What `bench --json` prints. Fields are added within a version, and never changed."""

from typing import Literal

from pydantic import BaseModel

Route = Literal["http", "grpc", "openai"]


class StepCost(BaseModel):
    name: str
    batch_size: int
    context: int | None = None  # cached tokens a row
    milliseconds: float
    floor_milliseconds: float  # the bytes that it must read, over the measured bandwidth


class Ratio(BaseModel):
    value: float
    interval: tuple[float, float] | None  # 95%, over the batches; None if there was one


class Drafting(BaseModel):
    """One drafter's work, by position in a block."""

    drafted: list[int]  # so the first is its rounds
    accepted: list[int]


class Run(BaseModel):
    name: str
    workload: str = ""
    batch_size: int
    answers: int | None = None
    tokens: int
    seconds: float  # wall clock, prefill included
    speedup: float  # tokens a second, over our target alone at the same batch size
    speedup_interval: tuple[float, float] | None = None
    over_peers: dict[str, Ratio] = {}  # by GGUF file, over llama.cpp's fastest setting with it
    same_ids: bool | None = None  # as our target alone, for runs that ought to be
    acceptance_rate: float | None = None
    tokens_per_round: float | None = None
    round_milliseconds: float | None = None  # the median engine step, host included
    mask_milliseconds: float | None = None  # a grammar's work for one answer in one round
    drafters: dict[str, Drafting] = {}


class RoundProfile(BaseModel):
    """The verifiers take the rows in turn, at temperature 0.6, top-k 20 and top-p 0.95."""

    batch_size: int
    round_milliseconds: float
    verification_share: float  # with sampling: the round's device time when the models are free
    host_share: float  # when a GPU is idle; on a CPU, the time outside the passes and the verdict
    correction_cost: float  # SecureSD's, as a share of the round, at equal tokens a round


class Arrivals(BaseModel):
    """Each pair is a median and a 95th percentile, over the requests."""

    name: str
    rate: float  # requests a second
    requests: int
    tokens: int
    seconds: float
    first_token_milliseconds: tuple[float, float]
    per_token_milliseconds: tuple[float, float]
    slowest_step_milliseconds: float


class HostTime(BaseModel):
    """A full batch of sampled streams, in process. The intervals are 95%, over some turns."""

    batch_size: int
    milliseconds: float  # of the engine's thread, for one round
    interval: tuple[float, float]
    parts: dict[str, float]  # of those milliseconds
    round_milliseconds: float  # wall clock
    idle_share: float  # of the wall clock, in which the device ran no round that was read
    idle_interval: tuple[float, float]
    tokens_per_second: float


class CpuTime(BaseModel):
    """In microseconds."""

    ports: float  # `serve`, and the other processes of its gate
    triton: float
    models: float  # the processes of `preprocess` and `speculator`, the engine's work included


class RouteCost(BaseModel):
    route: Route
    streams: int
    tokens_per_second: float  # that reached the clients
    tokens_per_chunk: float
    chunk: CpuTime  # over long answers, so with a small share of their requests' cost
    request: CpuTime  # for an answer of one token


class Results(BaseModel):
    format: Literal["bench"] = "bench"
    version: int = 1
    draft: str
    target: str
    hardware: str
    runtime: str
    dtype: str
    quantize: str = "none"
    quantize_draft: str = "none"
    torch: str
    llama_cpp: str | None = None  # llama-cpp-python's version
    through_triton: bool = False  # the runs; steps are always timed in process
    synthetic_acceptance: bool
    num_draft_tokens: int
    context: int
    bandwidth_gb_per_s: float
    steps: list[StepCost]
    runs: list[Run]
    profiles: list[RoundProfile] = []
    arrivals: list[Arrivals] = []
    host: list[HostTime] = []
    ports: list[RouteCost] = []
    simulated_round_ms: float | None = None  # if set, no device ran, and the tokens were made up
    fallbacks: dict[str, str] = {}  # the fast paths that were not timed, and why
