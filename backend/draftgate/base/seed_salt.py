"""The secret that is mixed into the seeds of lossy requests, when the policy has none."""

import functools
import os
import secrets

SEED_SALT_VARIABLE = "DRAFTGATE_SEED_SALT"


@functools.cache
def server_seed_salt() -> str:
    """Returns the secret from the environment, or else one drawn once for this process.

    `serve` passes its own to Triton, so that a seed means the same on every instance. The secret is not
    an option, because Triton shows a model's options to anyone who may read its config.
    """
    return os.environ.get(SEED_SALT_VARIABLE) or secrets.token_hex(16)
