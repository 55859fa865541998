"""The drafters that a request can name. To add one, write its file and list it here."""

from draftgate.drafters import eagle, lookup, model
from draftgate.drafters.protocol import Drafter

DRAFTERS: list[type[Drafter]] = [
    model.DraftModel,
    eagle.Eagle,
    lookup.Lookup,
]


def usable(with_draft_model: bool, is_head: bool = False) -> dict[str, type[Drafter]]:
    return {
        kind.name: kind
        for kind in DRAFTERS
        if not kind.needs_draft_model or (with_draft_model and kind.reads_target == is_head)
    }
