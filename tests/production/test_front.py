"""`draftgate openai` before a bare Triton, over TLS."""

import json
import shutil
import signal
import ssl
import subprocess
import sys

import httpx
import pytest

from draftgate.base.errors import SetupError
from draftgate.gate.tls import Certificate
from draftgate.serving.launcher import Address

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not on PATH")


def certify(folder):
    """Writes a new pair, and returns a client that trusts it alone."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return httpx.Client(
        verify=ssl.create_default_context(cafile=folder / "cert.pem"), trust_env=False
    )


def test_it_serves_https_takes_a_new_certificate_and_cancels_what_outlives_its_drain(
    shared_server, tmp_path
):
    port, triton = Address.on_free_ports().http_port, f"127.0.0.1:{shared_server.address.grpc_port}"
    command = [sys.executable, "-m", "draftgate", "openai", f"--url={triton}", f"--port={port}"]
    command += ["--tls-cert=cert.pem", "--tls-key=key.pem", "--drain-seconds=0"]
    command.append("--port-processes=2")
    url, pipes = f"https://127.0.0.1:{port}", {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        certify(tmp_path) as old,
        subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as front,
    ):
        try:
            assert url in front.stdout.readline()
            (tmp_path / "key.pem").write_text("half written")
            front.send_signal(signal.SIGHUP)
            assert "must be a PEM certificate" in front.stderr.readline()
            assert old.get(f"{url}/health").status_code == 200

            request = {"prompt": "w4", "max_tokens": 45_000, "end_id": -1, "stream": True}
            with certify(tmp_path) as new:
                front.send_signal(signal.SIGHUP)
                assert "Reloaded" in front.stderr.readline()
                for _ in range(10):  # each on a new connection, to whichever process takes it
                    assert new.get(f"{url}/health", headers={"connection": "close"}).is_success
                with new.stream("POST", f"{url}/v1/completions", json=request) as reply:
                    front.terminate()
                    *_, last, _ = filter(None, reply.iter_lines())
            assert json.loads(last.removeprefix("data:"))["error"]["code"] == "cancelled"
            assert (front.wait(60), front.stderr.read()) == (0, "")
        finally:
            front.kill()


def test_a_missing_certificate_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"cannot read .*none\.pem"):
        Certificate(tmp_path / "none.pem", None)
