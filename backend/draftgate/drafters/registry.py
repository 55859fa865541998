"""The drafters that a request can name. To add one, write its file and list it here."""

from draftgate.drafters import lookup, model
from draftgate.drafters.protocol import Drafter

DRAFTERS: list[type[Drafter]] = [
    model.DraftModel,
    lookup.Lookup,
]


def usable(with_draft_model: bool) -> dict[str, type[Drafter]]:
    return {kind.name: kind for kind in DRAFTERS if with_draft_model or not kind.needs_draft_model}
