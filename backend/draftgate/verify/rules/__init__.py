"""The verifiers that a request can name. To add one, write its file and list it here."""

from draftgate.verify.rule import Rule
from draftgate.verify.rules import bild, bounded, cascade, fly, fsd, lossless, lossy, mars, pad

_ALL: list[type[Rule]] = [
    lossless.Lossless,
    lossy.Lossy,
    bild.BiLD,
    cascade.Cascade,
    fsd.FSD,
    fly.FLy,
    mars.MARS,
    pad.PAD,
    bounded.Bounded,
]
RULES = {rule.name: rule for rule in _ALL}
MAX_PARAMETERS = max(len(rule.model_fields) for rule in _ALL)
