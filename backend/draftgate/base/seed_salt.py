"""The secret that is mixed into the seeds of lossy requests, when the policy has none."""

import functools
import os
import secrets

SEED_SALT_VARIABLE = "DRAFTGATE_SEED_SALT"


@functools.cache
def server_seed_salt() -> str:
    """Drawn once for each process, unless the environment hands one down.

    `serve` hands its own to Triton, so that a seed means the same on every instance. It is not an
    option, because Triton shows a model's options to whoever may read its config.
    """
    return os.environ.get(SEED_SALT_VARIABLE) or secrets.token_hex(16)
