import json
import subprocess
import sys

from draftgate.serving.log_file import LogFile

# A limit on a file's size ends a write part of the way through, as a full disk does.
FILLING = """
import resource, signal, sys
from pathlib import Path
from draftgate.serving.log_file import LogFile

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
usual = resource.getrlimit(resource.RLIMIT_FSIZE)
for number, room in enumerate([usual[0], 150, 150, usual[0]]):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
    log = LogFile(Path(sys.argv[1]), lambda: print("lost", number))
    log.write({"number": number, "text": "x" * 80})
    log.close()
"""


def test_a_disk_that_fills_and_is_freed_leaves_whole_lines_and_each_loss_is_told(tmp_path):
    path = tmp_path / "log"
    told = subprocess.check_output([sys.executable, "-c", FILLING, path], text=True)
    assert told.splitlines() == ["lost 1", "lost 2"]
    assert [json.loads(each)["number"] for each in path.read_text().splitlines()] == [0, 3]


def test_a_line_that_a_crash_tore_does_not_swallow_the_next(tmp_path):
    path = tmp_path / "log"
    path.write_text('{"number": 0}\n{"num')
    log = LogFile(path)
    log.write({"number": 2})
    log.close()
    assert path.read_text().splitlines() == ['{"number": 0}', '{"num', '{"number": 2}']
