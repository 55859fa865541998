"""Decides which verifiers clients may use. A rule with no proved limit needs the operator's consent."""

from collections.abc import Collection

from draftgate.admission.policy import Policy
from draftgate.admission.settings import rules_named
from draftgate.base.errors import RequestError
from draftgate.base.options import Limits
from draftgate.verify.rule import Rule
from draftgate.verify.rules import RULES
from draftgate.verify.rules.bounded import Bounded
from draftgate.verify.rules.lossless import Lossless
from draftgate.verify.rules.pad import PAD

_FLAG, _POLICY_ENTRY = "--verifiers", "the policy's `verifiers`"


def check_permitted(
    rule: Rule, limits: Limits, policy: Policy, floor: int, own_pivot_head: bool
) -> None:
    """Raises RequestError if the rule is not allowed. The message says how the operator can allow it."""
    if isinstance(rule, Lossless):
        return
    flagged = rules_named(limits.verifiers.split(",")) if limits.verifiers else None
    written = {_FLAG: flagged, _POLICY_ENTRY: policy.verifiers}
    if lists := {source: names for source, names in written.items() if names is not None}:
        _check_listed(rule, lists)
    elif floor:
        _check_implied(rule, policy.named_verifiers | ({PAD.name} if own_pivot_head else set()))


def _check_listed(rule: Rule, lists: dict[str, tuple[str, ...]]) -> None:
    """If both the flag and the policy have a list, a rule must be on both."""
    if lacking := [source for source, names in lists.items() if rule.name not in names]:
        allowed = set(RULES).intersection(*lists.values())
        raise _refusal(rule, allowed, f"by adding it to {' and '.join(lacking)}")


def _check_implied(rule: Rule, implied: set[str]) -> None:
    """With no list, clients may use the `implied` rules, and `bounded` up to its default limits."""
    if rule.name in implied:
        return
    if not isinstance(rule, Bounded):
        raise _refusal(rule, implied | {Bounded.name}, f"with {_FLAG} {rule.name}")
    for name in ("budget", "max_lift"):
        value, most = getattr(rule, name), Bounded.model_fields[name].default
        if value > most:
            raise RequestError(
                name,
                f"must be at most {most:g} on this server; it is {value:g}. "
                f"The operator can allow more with {_FLAG} {rule.name}",
            )


def _refusal(rule: Rule, allowed: Collection[str], remedy: str) -> RequestError:
    names = ", ".join(name for name in RULES if name == Lossless.name or name in allowed)
    return RequestError(
        "verifier",
        f"must be one of {names} on this server. The operator can allow {rule.name} {remedy}",
    )
