"""`draftgate serve`, on a repository that is already written instead of a fresh one."""

import shutil
import sys
from contextlib import contextmanager
from functools import partial

from draftgate.cli import main
from draftgate.serving import launcher
from tests.released.usage import TOY_FLAGS
from tests.support.triton import serve_command


@contextmanager
def serving_repository(repository):
    port = launcher.Address.on_free_ports().http_port
    program = sys.executable, "-m", "tests.released.serve", str(repository)
    with serve_command(*TOY_FLAGS, f"--openai-port={port}", program=program) as triton:
        triton.openai_port = port
        yield triton


def copy_allowing_every_rule(stored, folder, *_):
    """The release allowed them all. Its repository needs this one line to go on doing so."""
    shutil.copytree(stored, folder)
    with (folder / "speculator" / "config.pbtxt").open("a") as config:
        config.write('parameters { key: "verifiers" value { string_value: "all" } }\n')


if __name__ == "__main__":
    launcher.write_repository = partial(copy_allowing_every_rule, sys.argv.pop(1))
    main()
