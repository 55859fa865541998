"""`draftgate serve`, on a repository that is already written instead of a fresh one."""

import shutil
import sys
from contextlib import contextmanager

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


if __name__ == "__main__":
    stored = sys.argv.pop(1)
    launcher.write_repository = lambda folder, *_, **__: shutil.copytree(stored, folder)
    main()
