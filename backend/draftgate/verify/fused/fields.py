"""The numbers that the kernels and the host share. A kernel can read only a `constexpr` global."""

import math

from triton.language import constexpr

from draftgate.base.options import MAX_DRAFT_TOKENS
from draftgate.text import bitmask
from draftgate.verify import metadata, race, sampling, schedule
from draftgate.verify.rejection_sampler import BY_SLOT
from draftgate.verify.rule import Source
from draftgate.verify.rules import MAX_PARAMETERS, RULES, bounded
from draftgate.verify.verdict import Origin

INF = constexpr(math.inf)
IMPOSSIBLE, COLDEST = constexpr(sampling.IMPOSSIBLE), constexpr(sampling.COLDEST)
FIRST_MIXER, SECOND_MIXER = map(constexpr, race.MIXERS)
LOW_BITS, NEARLY_ONE = constexpr(race.LOW_BITS), constexpr(race.NEARLY_ONE)
PROMPT_USE, PARAMETERS = constexpr(metadata.PROMPT_USE), constexpr(MAX_PARAMETERS)
DECISIVE, LEAST_FACTOR = constexpr(schedule.DECISIVE), constexpr(bounded.LEAST_FACTOR)
DICTATED, WORD_BITS = constexpr(schedule.DICTATED), constexpr(bitmask.WORD_BITS)
SLOT_BLOCK = constexpr(1 << MAX_DRAFT_TOKENS.bit_length())

# The columns of `SamplingMetadata.params`.
_column = {name: constexpr(index) for index, name in enumerate(metadata.SamplingParams._fields)}
SETTINGS = constexpr(len(_column))
TEMPERATURE, GREEDY = _column["temperature"], _column["greedy"]
TOP_K, TOP_P, MIN_P = _column["top_k"], _column["top_p"], _column["min_p"]
BIASED, MASKED = _column["biased"], _column["masked"]
PENALISED, REPETITION = _column["penalised"], _column["repetition"]
PRESENCE, FREQUENCY = _column["presence"], _column["frequency"]
MIN_TOKENS_LEFT = _column["min_tokens_left"]
HAS_DRAFT_PROBS = _column["has_draft_probs"]
WANTS_LOG_PROBS = _column["wants_log_probs"]
RULE, STRICT_POSITION = _column["rule"], _column["strict_position"]
STRICT_TOKENS, FLOOR, EXPONENT = _column["strict_tokens"], _column["floor"], _column["exponent"]
COUNTS_DECISIONS, SPENT = _column["counts_decisions"], _column["spent"]
STATE_ROW = _column["state_row"]

# The blocks of a verdict's columns. The tokens come first.
ORIGINS, LOG_PROBS, WINDOW_STEPS, CHARGES, PER_ROW = map(constexpr, range(1, len(BY_SLOT) + 1))

# The last axis of `SamplingMetadata.uniforms`.
PURPOSES = constexpr(4)
FOR_DRAFT, FOR_ACCEPT, FOR_COMPONENT, FOR_TOKEN = map(constexpr, range(4))

# The statistics of a place, and of each of its tiles. A total is a sum of exp((logit - peak) / T).
STATISTICS = constexpr(16)
PEAK, BEST, SECOND, RUNNER_UP, TOTAL, CUT = map(constexpr, range(6))  # of the adjusted logits
BROKEN, RAW_PEAK, SOFT_TOTAL, SOFT_ENTROPY, RAW_TOTAL = map(constexpr, range(6, 11))
RAW_ENTROPY, DRAFT_PROB, DRAFT_LOG_PROB = map(constexpr, range(11, 14))  # two pivot scalars first
LIFT, LENIENCY = map(constexpr, range(14, 16))  # kept for the ledger

# How a row's round ends: at which slot, drawn from which sources, and whether lossless verification
# would have accepted the draft there.
ENDING = constexpr(4)
LAST, SOURCE, LOSSLESS_SOURCE, STOOD = map(constexpr, range(4))

TARGET, RESIDUAL = constexpr(Source.TARGET.value), constexpr(Source.RESIDUAL.value)
ARGMAX, DRAFT = constexpr(Source.ARGMAX.value), constexpr(Source.DRAFT.value)
SOURCES = constexpr(len(Source))
ACCEPTED, RELAXED = constexpr(Origin.ACCEPTED.value), constexpr(Origin.RELAXED.value)
RECOVERED, BONUS = constexpr(Origin.RECOVERED.value), constexpr(Origin.BONUS.value)

_rule = {name: constexpr(metadata.RULE_IDS[rule]) for name, rule in RULES.items()}
LOSSY, BILD, CASCADE, FSD = _rule["lossy"], _rule["bild"], _rule["cascade"], _rule["fsd"]
FLY, MARS, PAD, BOUNDED = _rule["fly"], _rule["mars"], _rule["pad"], _rule["bounded"]
FUSED_RULES = {"lossless", "lossy", "bild", "cascade", "fsd", "fly", "mars", "pad", "bounded"}
