import random
import sys

import pytest

from draftgate.drafters.lookup import Lookup, SuffixAutomaton
from draftgate.scheduling.scheduler import Sequence


def longest_repeat(text):
    for length in range(len(text) - 1, 0, -1):
        if (start := text.find(text[-length:])) < len(text) - length:
            return length, start + length
    return 0, 0


@pytest.mark.parametrize("letters", [1, 2, 3, 20])
def test_it_finds_what_a_plain_search_finds(letters):
    index, text = SuffixAutomaton(), b""
    for token in random.Random(letters).choices(range(letters), k=300):
        index.append(token)
        text += bytes([token])
        assert index.longest_repeat() == longest_repeat(text)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3], []),
        ([1, 2, 9, 9, 0, 1, 2, 3, 4, 5, 6, 0, 1, 2], [3, 4, 5, 6]),
        ([7, 1, 2, 1], [2, 1, 2, 1]),
    ],
    ids=["nothing-repeats", "the-longest-match-wins", "a-loop-goes-round"],
)
def test_guesses(tokens, expected):
    assert [token for token, _ in Lookup(None).guess(Sequence(tokens, 99), 4)] == expected


def test_a_sequence_sees_nothing_of_another():
    lookup, first = Lookup(None), Sequence([1, 2, 3, 1], 99)
    assert lookup.guess(first, 2)
    assert lookup.guess(Sequence([5, 1, 2], 99), 2) == []


@pytest.mark.parametrize("letters", [1, 4, 5000])
def test_the_work_for_a_token_does_not_grow_with_the_context(letters):
    def lines_run(context):
        generator = random.Random(0)
        tokens = generator.choices(range(letters), k=context)
        lookup, sequence, lines = Lookup(None), Sequence(tokens, 10**6), []
        lookup.guess(sequence, 8)

        def trace(frame, event, argument):
            lines.append("lookup" in frame.f_code.co_filename)
            return trace

        sys.settrace(trace)
        try:
            for token in [*generator.choices(range(letters), k=200), *tokens[50:250]]:
                tokens.append(token)
                lookup.guess(sequence, 8)
        finally:
            sys.settrace(None)
        return sum(lines)

    # The longer text has more matches to copy from, which is bounded work.
    assert lines_run(20_000) < 1.4 * lines_run(2_000)
