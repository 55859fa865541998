import math
import random

import pytest

from draftgate.admission.request import AdmissionConfig, Request
from draftgate.admission.settings import Settings
from draftgate.base.errors import RequestError
from draftgate.base.options import Limits
from tests.support.script import VERIFIERS, ask, constant, scripted

TERMS = AdmissionConfig(
    Limits(verifiers="all"),
    context=64,
    vocab_size=10,
    has_pivot_head=False,
    drafters=("model", "lookup"),
)


def admit(prompt=(1, 2, 3), **values):
    return Request.admit(list(prompt), values, TERMS)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"top_p": 2}, "top_p: must be a finite number, at least 0 and at most 1; got 2"),
        ({"temperature": -1}, "temperature: must be a finite number, at least 0"),
        ({"temperature": "nan"}, "temperature: must be a finite number"),
        ({"max_tokens": 0}, "max_tokens: must be at least 1"),
        ({"max_tokens": True}, "max_tokens: must be a whole number"),
        ({"max_tokens": 62}, "max_tokens: must be at most 61"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens: must be at most max_tokens"),
        ({"num_draft_tokens": 17}, "num_draft_tokens: .* at most 16"),
        ({"verifier": "losy"}, "verifier: must be one of lossless, .* nearest is 'lossy'"),
        ({"verifier": "pad"}, "verifier: .*draftgate pivot train.*--pivot-head"),
        ({"verifier": "lossy", "epsilom": 1}, "epsilom: .*nearest valid one is 'epsilon'"),
        ({"verifier": "lossy", "sigma": 1}, "sigma: belongs to verifier pad; lossy takes epsilon"),
        ({"verifier": "bild", "rollback": math.inf}, "rollback: must be a finite number"),
        ({"verifier": "fsd", "divergence": "l2"}, "divergence: must be one of js, kl, tv"),
        ({"strict_tokens": 3}, "strict_tokens: must be at least 4"),
        ({"schedule": "power", "gamma": 0.5}, "gamma: must be at least 1"),
        ({"gamma": 2}, "gamma: applies only to schedule power"),
        ({"stop_words": ["a"] * 33}, "stop_words: takes at most 32"),
        ({"stop_words": ["a" * 257]}, "stop_words: .*at most 256 characters"),
        ({"rearm_on": '["a", '}, "rearm_on: looks like a JSON list"),
        ({"timeout_s": 601}, "timeout_s: must be at most 600"),
        ({"end_id": 10}, "end_id: must be from 0 to 9"),
        ({"preset": "fast"}, "preset: "),
        ({"prompt": []}, "input_ids: must hold at least one"),
        ({"prompt": [10]}, "input_ids: every id must be from 0 to 9"),
        ({"prompt": [1] * 64}, "prompt: has 64 tokens"),
    ],
)
def test_a_refusal_names_the_field_and_what_it_allows(values, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        admit(**values)


def test_numbers_as_text_and_any_letter_case_mean_the_clean_form():
    messy = admit(
        verifier=" FSD", divergence="KL", threshold="0.5", schedule="Linear", strict_tokens="6"
    )
    assert messy == admit(
        verifier="fsd", divergence="kl", threshold=0.5, schedule="linear", strict_tokens=6
    )


@pytest.mark.parametrize(
    ("values", "greedy"),
    [
        ({}, True),
        ({"top_k": 0, "top_p": 0}, True),
        ({"temperature": 0, "top_p": 0.9}, True),
        ({"top_p": 0.9}, False),
        ({"top_k": 5}, False),
        ({"temperature": 0.2}, False),
    ],
)
def test_when_a_request_is_greedy(values, greedy):
    assert admit(**values).greedy is greedy


def test_any_value_is_either_refused_cleanly_or_served():
    engine = scripted(constant([0.5, 0.3, 0.2]), constant([0.2, 0.3, 0.5]), eos=[0])
    names = [
        *Settings.model_fields,
        "epsilon",
        "threshold",
        "window",
        "rollback",
        "sigma",
        "\x1b[0m",
    ]
    values = [
        0,
        1,
        -1,
        2,
        0.5,
        1e-300,
        1e300,
        2**70,
        math.nan,
        True,
        None,
        "",
        "x",
        "\ud800",
        "[",
        [],
        [1],
        {},
    ]
    generator, served = random.Random(0), 0
    for _ in range(1500):
        settings = {"verifier": generator.choice(VERIFIERS), "max_tokens": 3, "temperature": 1}
        settings[generator.choice(names)] = generator.choice(values)
        try:
            answer = ask(engine, [1], **settings | {"max_tokens": settings["max_tokens"] or 0})
        except RequestError:
            continue
        served += 1
        # A grammar is compiled after admission, so its refusal is the request's ending.
        assert answer[-1].error is None or type(answer[-1].error) is RequestError, settings
    assert served > 100


def test_a_reply_describes_a_limited_number_of_tokens():
    admission = AdmissionConfig(Limits(), 200_000, 10, has_pivot_head=False, drafters=("model",))
    many = {"top_logprobs": 19, "num_return_sequences": 100}
    assert Request.admit([1], many | {"fill_context": True}, admission).max_tokens == 1000
    assert Request.admit([1] * 5000, many | {"max_tokens": 1000}, admission).max_tokens == 1000
    for prompt, more in [([1], {"max_tokens": 1001}), ([1] * 1000, {"prompt_logprobs": True})]:
        with pytest.raises(RequestError, match=r"^top_logprobs: .* at most 2000000 log-prob"):
            Request.admit(prompt, many | more, admission)
