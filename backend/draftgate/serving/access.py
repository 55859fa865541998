"""Who may call the models. Named keys decide, or else the one key in the environment."""

from draftgate.base.errors import UnauthorizedError
from draftgate.engine.rulebook import Rulebook
from draftgate.serving.caller import Caller, environment_key


def needs_key(rulebook: Rulebook) -> bool:
    return rulebook.keys is not None or bool(environment_key())


def key_of(caller: Caller, rulebook: Rulebook) -> str | None:
    """The name of the caller's key, if keys have names. Raises UnauthorizedError."""
    if rulebook.keys is None and (key := environment_key()) and not caller.knows(key):
        raise UnauthorizedError()
    return rulebook.key_of(caller.secret)
