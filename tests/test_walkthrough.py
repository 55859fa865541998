"""The commands of docs/walkthrough.md, as they are printed, on tiny models."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from draftgate.serving.launcher import Address
from tests.support import engines

PAGE = Path(__file__).parent.parent / "docs" / "walkthrough.md"


def test_from_checkpoints_to_a_load_report(make_model, tmp_path):
    model = make_model(**engines.ARCHITECTURES["qwen2"], max_position_embeddings=512)
    ports = {name.upper(): port for name, port in Address.on_free_ports() if "port" in name}
    chosen, *steps = re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)
    ours = "".join(
        f"{name}={each}\n" for name, each in (ports | {"DRAFT": model, "TARGET": model}).items()
    )
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    shell = subprocess.Popen(
        ["bash", "-euc", "".join([chosen, ours, *steps])],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "no_proxy": "localhost"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        printed = shell.communicate(timeout=300)[0]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)
    assert shell.returncode == 0, printed
    assert (tmp_path / "models/ensemble/config.pbtxt").is_file()
    assert "budget_spent" in printed
    rows = json.loads((tmp_path / "load-report/results.json").read_text())
    assert "bild" in str(rows)
    assert (tmp_path / "load-report/report.html").is_file()
