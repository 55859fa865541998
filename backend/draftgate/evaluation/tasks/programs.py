"""Programs judged by unit tests: MBPP and HumanEval.

The child process has limits that contain accidents. It is not a security sandbox.
"""

import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from draftgate.base.errors import SetupError
from draftgate.evaluation.tasks.sources import Source, read_source
from draftgate.evaluation.tasks.task import Example

TIME_LIMIT_SECONDS = 10
MEMORY_LIMIT_BYTES = 1 << 30
_FILE_LIMIT_BYTES = 1 << 24
_FENCED = re.compile(r"```[\w+]*[ \t]*\n(.*?)(?:```|\Z)", re.DOTALL)

# The child creates the token's file after the tests, so a program that exits early does not pass.
_CHILD = """
import pathlib, resource, sys
memory, file_size, seconds, token = sys.argv[1:]
for name, limit in ("AS", memory), ("FSIZE", file_size), ("CPU", seconds), ("CORE", 0):
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (int(limit), int(limit)))
mark = pathlib.Path(token).resolve()
exec(pathlib.Path("program.py").read_text("utf-8"), {"__name__": "solution"})
mark.touch()
"""


def passes(program: str, seconds: int = TIME_LIMIT_SECONDS) -> bool:
    token = secrets.token_hex(8)
    limits = map(str, (MEMORY_LIMIT_BYTES, _FILE_LIMIT_BYTES, seconds + 1))
    with tempfile.TemporaryDirectory(prefix="draftgate-", ignore_cleanup_errors=True) as scratch:
        Path(scratch, "program.py").write_text(program, "utf-8", errors="replace")
        child = subprocess.Popen(
            [sys.executable, "-I", "-c", _CHILD, *limits, token],
            cwd=scratch,
            env={"HOME": scratch, "TMPDIR": scratch, "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(seconds)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # the program, and every process that it started
        child.wait()
        return Path(scratch, token).exists()


def load_mbpp(source: Source) -> list[Example]:
    examples, statement = [], ("text", "prompt")
    for record in read_source(source, statement):
        test_list = record.get(["test_list"])
        if not isinstance(test_list, list):
            raise SetupError(f"{record.place}: test_list must be a JSON list of assertions")
        tests = "\n".join(map(str, test_list))
        setup = record.fields.get("test_setup_code") or "\n".join(
            record.fields.get("test_imports", [])
        )
        question = f"{record.text(statement)}\nYour code should pass these tests:\n\n{tests}"
        examples.append(Example(question, reference={"opening": "", "tests": f"{setup}\n{tests}"}))
    return examples


def load_humaneval(source: Source) -> list[Example]:
    examples = []
    for record in read_source(source, ["prompt"]):
        opening = str(record.get(["prompt"]))
        tests = f"{record.get(['test'])}\ncheck({record.text(['entry_point'])})"
        question = f"Complete this Python function.\n\n```python\n{opening}```"
        examples.append(Example(question, reference={"opening": opening, "tests": tests}))
    return examples


def score(example: Example, answer: str) -> float:
    """Run the tests. HumanEval's prompt ends in a docstring, so a body or a function may follow it."""
    answer = answer.rpartition("</think>")[2]
    blocks = _FENCED.findall(answer) or [answer]
    code = next((block for block in blocks if "def " in block), blocks[0])
    return float(
        passes("\n".join([example.reference["opening"], code, example.reference["tests"]]))
    )
