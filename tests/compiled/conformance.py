"""What every runner must do, checked against transformers.

A runtime takes part by subclassing `Conformance` with the fixture `subject`.
"""

from dataclasses import dataclass

import pytest
import torch

from draftgate.base.arrays import table
from draftgate.engine.core import Engine
from draftgate.runners.probe import relative_error
from draftgate.runners.protocol import Batch, ReturnLogits
from tests.support import tiny
from tests.support.script import VERIFIERS, ask, drain, submit

TOLERANCES = {"float32": 1e-4, "float16": 0.03, "bfloat16": 0.2}
ROWS = 4  # the engine must take so many at once


@dataclass
class Subject:
    engine: Engine  # of `model` in both roles, with a context of 64 or more and no prefix reuse
    model: str
    dtype: str = "float32"
    tap: int | None = None


class Driver:
    """Feeds sequences to one runner, and checks all that comes back against a pass with no cache."""

    def __init__(self, subject, role):
        self.runner = getattr(subject.engine.pair, role)
        self.tap = subject.tap if role == "target" else None
        self.tolerance = TOLERANCES[subject.dtype]
        self.model = tiny.reference_model(subject.model)
        per_row = -(-64 // self.runner.capacity.page_size)
        order = torch.randperm(ROWS * per_row, generator=torch.Generator().manual_seed(1))
        self.pages = order.view(ROWS, per_row).tolist()
        self.sequences = [[] for _ in range(ROWS)]

    def roll_back(self, row, length):
        del self.sequences[row][length:]

    @torch.inference_mode()
    def feed(self, want, new):
        """`new` maps a row to its new tokens."""
        columns = (
            table(list(new.values())),
            [len(self.sequences[row]) for row in new],
            [len(tokens) for tokens in new.values()],
            [self.pages[row] for row in new],
        )
        batch = Batch(*(torch.tensor(each, device=self.runner.device) for each in columns))
        output = self.runner.forward(batch, want)
        for index, (row, tokens) in enumerate(new.items()):
            self.sequences[row] += tokens
            if want is ReturnLogits.NONE or not tokens:
                continue
            count = 1 if want is ReturnLogits.LAST else len(tokens)
            expected = self.model(torch.tensor([self.sequences[row]]), output_hidden_states=True)
            self.compare(output.logits[index, :count], expected.logits[0, -count:])
            if want is ReturnLogits.ALL and self.tap is not None:
                self.compare(
                    output.hidden[index, :count], expected.hidden_states[self.tap][0, -count:]
                )

    def compare(self, found, expected):
        assert relative_error(found.float().cpu(), expected) < self.tolerance


class Conformance:
    @pytest.fixture
    def target_driver(self, subject):
        return Driver(subject, "target")

    def test_prefill_verification_and_rollback(self, target_driver):
        feed = target_driver.feed
        feed(ReturnLogits.NONE, {0: tiny.prompt(9, 1), 1: tiny.prompt(30, 2), 2: tiny.prompt(2, 3)})
        feed(ReturnLogits.NONE, {0: tiny.prompt(6, 4)})
        feed(ReturnLogits.ALL, {2: [5], 0: [6], 1: [7]})
        feed(
            ReturnLogits.ALL,
            {0: tiny.prompt(6, 5), 1: tiny.prompt(3, 6), 2: [8], 3: tiny.prompt(4, 7)},
        )
        target_driver.roll_back(0, 17)
        target_driver.roll_back(3, 1)
        feed(ReturnLogits.ALL, {3: [9, 10], 0: tiny.prompt(17, 8)})

    def test_draft_steps_with_a_row_catching_up_and_a_row_idle(self, subject):
        driver = Driver(subject, "draft")
        driver.feed(ReturnLogits.NONE, {row: tiny.prompt(14 + row, row) for row in range(3)})
        driver.feed(ReturnLogits.LAST, {0: [5, 6], 1: [7], 2: [], 3: [4]})
        driver.feed(ReturnLogits.LAST, {0: [8], 1: [], 2: []})
        driver.roll_back(0, 15)
        driver.feed(ReturnLogits.LAST, {2: [9], 1: [10], 0: [11]})

    def test_a_sequence_that_sits_out_is_left_alone(self, target_driver):
        target_driver.feed(ReturnLogits.NONE, {row: tiny.prompt(7, row) for row in range(ROWS)})
        for row in range(ROWS):
            target_driver.feed(ReturnLogits.ALL, {row: tiny.prompt(5, 10 + row)})

    def test_what_an_earlier_sequence_left_in_the_cache_is_not_seen(self, target_driver):
        target_driver.feed(ReturnLogits.NONE, {0: tiny.prompt(60, 1)})
        target_driver.roll_back(0, 0)
        target_driver.feed(ReturnLogits.NONE, {0: tiny.prompt(3, 2)})
        target_driver.feed(ReturnLogits.ALL, {0: [5, 6]})

    def test_the_last_positions_of_the_context_beside_a_wider_row(self, target_driver):
        target_driver.feed(ReturnLogits.NONE, {0: tiny.prompt(61, 1)})
        target_driver.feed(ReturnLogits.ALL, {0: [5, 6], 1: tiny.prompt(17, 2)})

    def test_greedy_lossless_output_is_the_targets_and_its_own_drafts_are_accepted(self, subject):
        prompts = [tiny.prompt(3 + 5 * index, index) for index in range(ROWS + 2)]
        answers = [
            submit(subject.engine, prompt, num_draft_tokens=k, max_tokens=12, end_id=-1)
            for k, prompt in enumerate(prompts)
        ]
        drain(subject.engine)
        model = tiny.reference_model(subject.model)
        for prompt, answer in zip(prompts, answers, strict=True):
            logits = model(torch.tensor([prompt + answer.ids])).logits[0, len(prompt) - 1 : -1]
            shortfall = logits.amax(-1) - logits[range(12), answer.ids]
            assert (shortfall <= 2 * TOLERANCES[subject.dtype] * logits.std(-1)).all()
        drafted = sum(answer.summary.drafted for answer in answers)
        accepted = sum(answer.summary.accepted for answer in answers)
        assert accepted >= (1 if subject.dtype == "float32" else 0.7) * drafted > 0

    def test_every_verifier_runs(self, subject):
        for verifier in VERIFIERS:
            if verifier != "pad" or subject.engine.admission.has_pivot_head:
                settings = {"temperature": 1, "max_tokens": 7, "strict_tokens": 0, "end_id": -1}
                answer = ask(subject.engine, [4, 5], verifier=verifier, **settings)
                assert (len(answer.ids), answer.summary.finish_reason) == (7, "length")
