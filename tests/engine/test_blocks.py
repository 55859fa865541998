"""Committing a block at once gives what committing its tokens one by one does."""

import random

import pytest

from draftgate.engine.generation import Generation
from draftgate.text.dialects import DIALECTS
from tests.round.test_running_ahead import random_request, serve


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_on_random_answers_full_of_markers_stop_words_and_calls(dialect, monkeypatch):
    chance, taken, take_block = random.Random(7), [], Generation._take_block
    requests = [random_request(chance) for _ in range(60)]

    def counted(generation, outcome):
        taken.append(take_block(generation, outcome))
        return taken[-1]

    monkeypatch.setattr(Generation, "_take_block", counted)
    in_blocks = serve(requests, ahead=False, dialect=dialect)
    monkeypatch.setattr(Generation, "_take_block", lambda generation, outcome: False)
    assert in_blocks == serve(requests, ahead=False, dialect=dialect)
    assert min(taken.count(True), taken.count(False)) > 30
