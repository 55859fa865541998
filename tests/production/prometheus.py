"""A real Prometheus on loopback, and the queries that we ship for it."""

import json
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx

from draftgate.serving.launcher import Address

DEPLOY = Path(__file__).parents[2] / "deploy"


def dashboard_queries():
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [each.replace("$__rate_interval", "1m") for each in queries]


def alerted_metrics():
    return sorted(set(re.findall(r"\bdraftgate_\w+", (DEPLOY / "alerts.yml").read_text())))


@contextmanager
def scraping(port, folder):
    """Yields a function from a query to its values."""
    job = {"job_name": "draftgate", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    own = f"127.0.0.1:{Address.on_free_ports().http_port}"
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command += [f"--web.listen-address={own}", "--log.level=error"]

    def values_of(query):
        try:
            reply = client.get(f"http://{own}/api/v1/query", params={"query": query})
        except httpx.ConnectError:  # it is still starting
            return []
        assert reply.status_code in (200, 503), reply.text
        found = reply.json()["data"]["result"] if reply.is_success else []
        return [float(each["value"][1]) for each in found]

    with httpx.Client(trust_env=False) as client, subprocess.Popen(command, cwd=folder) as process:
        try:
            yield values_of
        finally:
            process.kill()
