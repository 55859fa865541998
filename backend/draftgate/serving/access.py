"""Who may call the models. Named keys decide, or else the one key in the environment."""

from draftgate.admission.policy_and_keys import PolicyAndKeys
from draftgate.base.errors import UnauthorizedError
from draftgate.serving.caller import Caller, environment_key


def needs_key(policy_and_keys: PolicyAndKeys) -> bool:
    return policy_and_keys.keys is not None or bool(environment_key())


def key_of(caller: Caller, policy_and_keys: PolicyAndKeys) -> str | None:
    """The name of the caller's key, if keys have names. Raises UnauthorizedError."""
    if policy_and_keys.keys is None and (key := environment_key()) and not caller.knows(key):
        raise UnauthorizedError()
    return policy_and_keys.key_of(caller.secret)
