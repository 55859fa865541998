"""The fused verifier against plain torch: on the GPU if there is one, else in Triton's interpreter."""

import math
import random
from functools import partial

import pytest
import torch

from draftgate.base.errors import SetupError
from draftgate.verify.fused import check
from draftgate.verify.fused.rejection_sampler import FusedRejectionSampler
from draftgate.verify.rejection_sampler import BY_SLOT, PlainRejectionSampler
from draftgate.verify.rule import Ruling
from draftgate.verify.rules import RULES
from draftgate.verify.verdict import Origin
from tests.support.gpu_path import DEVICE, mixed_metadata, play_round
from tests.support.script import constant, drain, scripted, submit
from tests.verify import test_against_reference, test_oracles

SMALL_TILES = partial(FusedRejectionSampler, tile=32, group=4)
# The interpreter takes a twentieth of a second for each token.
SLOW = () if DEVICE.type == "cuda" else pytest.mark.long


def assert_same_verdicts(metadata, steps, logits, make=SMALL_TILES):
    slots, hidden = logits.shape[1], torch.randn(*logits.shape[:2], 8, device=DEVICE)
    found, expected = (
        play_round(each(metadata), steps, logits, hidden).cpu()
        for each in (make, PlainRejectionSampler)
    )
    for packed in (found, expected):
        failed = packed[:, len(BY_SLOT) * slots, None] > 0
        void = (packed[:, :slots] < 0) | failed
        packed[:, : len(BY_SLOT) * slots][void.repeat(1, len(BY_SLOT))] = -1
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    return expected


@pytest.mark.parametrize(
    ("vocab", "changes"),
    [
        (7, {"top_k": 7, "top_p": 1e-9}),
        (33, {"top_k": 0, "top_p": 0.7, "temperature": 2, "wants_log_probs": 1}),
        (67, {"top_k": 9, "top_p": 1, "penalised": 1, "repetition": 1.5, "min_tokens_left": 2}),
        (64, {"top_k": 30, "temperature": 1e-7}),
        (31, {"temperature": 0, "greedy": 1, "penalised": 1, "frequency": 2, "strict_tokens": 2}),
    ],
)
def test_odd_sizes_with_ties_impossible_tokens_and_padding_ids(vocab, changes):
    torch.manual_seed(vocab)
    rows = len(RULES)
    logits = torch.randn(rows, 3, vocab + 3).mul(4).round().div(2).to(DEVICE)
    logits[..., 1], logits[..., vocab:] = -math.inf, 50
    steps = (logits + torch.randn_like(logits).round())[..., :-1].split(1, dim=1)
    if "penalised" in changes:
        logits[..., 5:7] += 3  # the tokens that are penalised and banned
    assert_same_verdicts(mixed_metadata(rows, 2, vocab, DEVICE, 8, **changes), steps, logits)


def test_logits_that_are_no_distribution_fail_only_their_row_and_only_if_the_targets():
    torch.manual_seed(0)
    logits = torch.randn(8, 2, 40, device=DEVICE)
    drafted = logits + torch.randn_like(logits) / 4
    logits[0, 0, 39], logits[1, 0, 3], logits[2, 0] = math.nan, math.inf, -math.inf
    drafted[3:6, 0, 7] = math.nan
    packed = assert_same_verdicts(mixed_metadata(8, 1, 40, DEVICE, 8), drafted.split(1, 1), logits)
    assert packed[:, 2 * len(BY_SLOT)].tolist() == [1, 1, 1, 0, 0, 0, 0, 0]


def test_a_rejected_draft_is_described_as_plain_torch_describes_it():
    torch.manual_seed(0)
    metadata = mixed_metadata(3, 2, 20, DEVICE, 8, wants_log_probs=1)
    metadata.describe_rejections = True
    logits = torch.randn(3, 3, 20, device=DEVICE) * 3
    packed = assert_same_verdicts(metadata, (-logits).split(1, 1), logits)
    assert packed.shape == (3, 3 * len(BY_SLOT) + 2 + 3 + 8)


def test_a_rule_with_no_kernel_takes_the_plain_path_in_its_own_rows_only(monkeypatch):
    judged = []

    def accept_all(block, threshold):
        judged.append(len(block.tokens))
        return Ruling(torch.ones_like(block.lossless))

    monkeypatch.setattr(RULES["mars"], "judge", accept_all)  # which the kernels know nothing of
    monkeypatch.setattr(FusedRejectionSampler, "plain_rules", {"mars"})
    torch.manual_seed(0)
    logits = torch.randn(len(RULES), 3, 20, device=DEVICE) * 3
    metadata = mixed_metadata(len(RULES), 2, 20, DEVICE, 8, masked=1, penalised=1, presence=1)
    metadata.masks.compute({row: [0, 0] for row in range(len(RULES))})
    metadata.config.openers.zero_()
    metadata.masks.bits.fill_(0xFFFF0), metadata.masks.forced.zero_()
    packed = assert_same_verdicts(metadata, (-logits).split(1, 1), logits)
    assert judged == [1, len(RULES)]
    assert packed[[*RULES].index("mars"), 3] == Origin.RELAXED


def test_the_check_at_start_up_passes_and_can_fail(monkeypatch):
    monkeypatch.setattr(check, "_SAMPLING", check._SAMPLING[:: 1 if DEVICE.type == "cuda" else 3])
    arguments = 50, (50, 64), torch.float16, DEVICE
    check.check_fused(*arguments)
    monkeypatch.setattr(check, "FusedRejectionSampler", PlainRejectionSampler)
    monkeypatch.setattr(check, "PlainRejectionSampler", Hasty)
    with pytest.raises(SetupError, match="differ"):
        check.check_fused(*arguments)


class Hasty(PlainRejectionSampler):
    """Forgets the correction."""

    def __init__(self, metadata):
        metadata.columns.strict_tokens.zero_()
        super().__init__(metadata)


@pytest.mark.parametrize("seed", [1, *(pytest.param(each, marks=SLOW) for each in (2, 4))])
def test_a_mixed_batch_equals_the_reference(seed):
    test_against_reference.compare(
        random.Random(seed), seed, 1, sampler=FusedRejectionSampler, device=DEVICE
    )


@pytest.mark.parametrize(
    ("case", "samples"),
    [
        (test_oracles.SAMPLED[0], 150),
        *(pytest.param(each, 6000, marks=SLOW) for each in test_oracles.SAMPLED),
    ],
)
def test_lossless_sampling_gives_the_targets_distribution(case, samples):
    test_oracles.sample_tokens(*case, samples, sampler=FusedRejectionSampler, device=DEVICE)


@pytest.mark.parametrize("runs", [pytest.param(4000, marks=SLOW)])
def test_lossless_sequences_are_distributed_as_the_targets(runs):
    test_oracles.sample_sequences(runs, sampler=FusedRejectionSampler, device=DEVICE)


def test_look_up_beside_the_draft_model_and_the_target_alone():
    def run(**how):
        engine = scripted(constant([0.4, 0.3, 0.2, 0.1]), constant([0.1, 0.4, 0.1, 0.4]), **how)
        common = {"verifier": "cascade", "strict_tokens": 0, "max_tokens": 8, "seed": 1}
        answers = [
            submit(engine, [1, 3, 1], drafter=drafter, num_draft_tokens=k, temperature=t, **common)
            for drafter, k in (("lookup", 3), ("model", 2), ("model", 0))
            for t in (0, 1)
        ]
        drain(engine)
        return [(each.ids, each.origins) for each in answers]

    assert run(sampler=FusedRejectionSampler, device=DEVICE) == run()
