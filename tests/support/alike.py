"""What transformers makes of a folder, to compare an engine with."""

import torch

from tests.support import tiny
from tests.support.script import ask


def greedy(model, ids, count):
    settings = {"max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
    given = torch.tensor([ids])
    made = model.generate(given, attention_mask=torch.ones_like(given), **settings)
    return made[0, len(ids) :].tolist()


def assert_same_log_probs(engine, folder, length=20, tolerance=1e-3):
    """Of a sampled answer, against transformers on that folder."""
    given, settings = tiny.prompt(length), {"temperature": 1, "seed": 0, "end_id": -1}
    answer = ask(engine, given, max_tokens=20, return_log_probs=True, **settings)
    logits = tiny.reference_model(folder)(torch.tensor([given + answer.ids])).logits[
        0, length - 1 : -1
    ]
    found = torch.tensor([each for update in answer for each in update.log_probs])
    expected = logits.log_softmax(-1)[range(20), answer.ids]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
