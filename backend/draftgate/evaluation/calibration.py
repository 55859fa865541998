"""Finds the fastest setting that stays within the operator's tolerances, and tests it afresh."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import NamedTuple

from draftgate.base.errors import SetupError
from draftgate.evaluation.metrics import worst_loss
from draftgate.evaluation.store import Answered
from draftgate.evaluation.study import Study
from draftgate.evaluation.sweep import LOSSLESS, TARGET, Setting
from draftgate.evaluation.tasks.task import Example

_MOST_UNDECIDED = 0.2  # of the target's answers


class Goal(NamedTuple):
    study: Study
    tolerance: float  # the score that may be lost, on each of the task's measures


class Check(NamedTuple):
    task: str
    measure: str
    prompts: int
    loss: float
    bound: float
    tolerance: float

    @property
    def holds(self) -> bool:
        return self.bound <= self.tolerance

    def __str__(self) -> str:
        return (
            f'{self.task}, "{self.measure}": a loss of {self.loss:.3f} on {self.prompts} prompts, '
            f"at most {self.bound:.3f}; {self.tolerance:g} is tolerated"
        )


class Trial(NamedTuple):
    """One setting, on one half of the prompts."""

    setting: Setting
    speed: float  # tokens a round, over lossless verification's
    checks: list[Check]

    @property
    def holds(self) -> bool:
        return all(check.holds for check in self.checks)


@dataclass(frozen=True)
class Calibration:
    search: list[Trial]  # fastest first
    confirmation: Trial | None

    @property
    def chosen(self) -> Setting:
        trial = self.confirmation
        return trial.setting if trial and trial.holds and trial.speed > 1 else LOSSLESS

    @property
    def reason(self) -> str:
        if trial := self.confirmation:
            if self.chosen.lossy:
                return (
                    f"{trial.setting} was the fastest to hold in the search, and held on the other "
                    f"prompts, with {trial.speed:.2f} times lossless's tokens a round."
                )
            outcome = "was no faster than lossless" if trial.holds else "did not hold"
            return f"{trial.setting} won the search, but {outcome} on the other prompts."
        if any(trial.holds for trial in self.search):
            return "No lossy setting that holds is faster than lossless."
        for check in (check for trial in self.search[:1] for check in trial.checks):
            if (least := worst_loss([0] * check.prompts, [0] * check.prompts)) > check.tolerance:
                return (
                    f"The data cannot support a lossy setting: with no loss at all, the search's "
                    f"{check.prompts} prompts of {check.task} would only bound it at {least:.3f}, "
                    f"and {check.tolerance:g} is tolerated. Use more prompts."
                )
        return "The data cannot support a lossy setting: none held within the tolerances."


def calibrate(goals: Sequence[Goal], settings: Sequence[Setting]) -> Calibration:
    for study, _ in goals:
        _check_decided(study, half_of(study.examples, 0))
    # Of two that are as fast, the one with the longer strict window is the safer.
    search = sorted(
        _try(goals, settings, half=0), key=lambda one: (-one.speed, -one.setting.strict_tokens)
    )
    winner = next((trial for trial in search if trial.holds and trial.speed > 1), None)
    # Only one is confirmed. Trying the next after a failure would make these prompts a search too.
    return Calibration(search, _try(goals, [winner.setting], half=1)[0] if winner else None)


def half_of(examples: Sequence[Example], half: int) -> list[Example]:
    """By the prompt's hash, so that it never changes sides when the run grows."""
    return [each for each in examples if int(each.key, 16) % 2 == half]


def _check_decided(study: Study, examples: Sequence[Example]) -> None:
    """Answers that are cut off before they decide score alike, and any setting would hold on them."""
    study.answer([TARGET], examples)
    found = study.ledger.answers[TARGET]
    answers = [found[each.key] for each in examples if each.key in found]
    cut_off = [each for each in answers if each.cut_off]
    undecided = sum(each.thinking or not next(iter(each.scores.values())) for each in cut_off)
    if undecided > _MOST_UNDECIDED * len(answers):
        thinks = any(each.thinking for each in cut_off)
        raise SetupError(
            f"{undecided} of the target's {len(answers)} answers to {study.name} were cut off at "
            f"{study.ledger.heading.conditions.max_tokens} tokens with nothing to score. Raise "
            "--max-tokens"
            + """, or add --chat-template-kwargs '{"enable_thinking": false}'""" * thinks
            + ", and use another --out."
        )


def _try(goals: Sequence[Goal], settings: Sequence[Setting], half: int) -> list[Trial]:
    for study, _ in goals:
        study.answer([TARGET, LOSSLESS, *settings], half_of(study.examples, half))
    return [_trial(goals, setting, half) for setting in settings]


def _trial(goals: Sequence[Goal], setting: Setting, half: int) -> Trial:
    speeds, checks = [], []
    for study, tolerance in goals:
        keys = [
            each.key for each in half_of(study.examples, half) if each.key not in study.too_long
        ]
        own, target, lossless = (
            [study.ledger.answers[each][key] for key in keys]
            for each in (setting, TARGET, LOSSLESS)
        )
        speeds.append(_tokens_per_round(own) / _tokens_per_round(lossless) if keys else 1)
        for measure in study.ledger.heading.measures:
            # An unreadable verdict counts against the setting, whichever side it is on.
            scores = [each.scores[measure] or 0 for each in own]
            wanted = [1 if (score := each.scores[measure]) is None else score for each in target]
            loss = fmean(wanted) - fmean(scores) if keys else 0
            checks.append(
                Check(study.name, measure, len(keys), loss, worst_loss(scores, wanted), tolerance)
            )
    return Trial(setting, geometric_mean(speeds), checks)


def _tokens_per_round(answers: list[Answered]) -> float:
    return sum(len(each.token_ids) for each in answers) / sum(each.rounds for each in answers)
