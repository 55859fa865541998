"""The alert rules under promtool: each fires on its own fault, and on no other."""

import json
import shutil
import subprocess

import pytest

from tests.production.prometheus import DEPLOY

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")

# What each counter gains in a minute.
WELL = {
    'output_tokens_total{verifier="pad"}': 1000,
    'relaxed_tokens_total{verifier="pad"}': 50,
    'relaxed_surprise_total{verifier="pad"}': 100,
    'drafted_by_total{drafter="model"}': 1200,
    "rounds_total": 300,
    "batch_size_sum": 300,
    "batch_size_count": 300,
    "failures_total": 0,
    'refusals_total{reason="unhealthy"}': 0,
}
NO_DRAFTS = {'drafted_by_total{drafter="model"}': 0}
MANY_RELAXED = {'relaxed_tokens_total{verifier="pad"}': 200}


@pytest.mark.parametrize(
    ("changes", "reload_failed", "alert"),
    [
        ({}, 0, None),
        (MANY_RELAXED, 0, "RelaxedShareHigh"),
        ({'output_tokens_total{verifier="pad"}': 100}, 0, None),  # too few to judge by
        ({'relaxed_surprise_total{verifier="pad"}': 300}, 0, "RelaxedTokensUnlikely"),
        (NO_DRAFTS, 0, "SpeculationStopped"),
        (NO_DRAFTS | {"batch_size_count": 20}, 0, None),
        (dict.fromkeys(WELL, 0), 0, None),
        ({"failures_total": 1}, 0, "RequestsFailing"),
        ({"request_log_lost_total": 1}, 0, "LogLinesLost"),
        ({}, 1, "ReloadFailed"),
    ],
)
def test_what_fires(changes, reload_failed, alert, tmp_path):
    series = {name: f"0+{gain}x40" for name, gain in (WELL | changes).items()}
    series["reload_failed"] = f"{reload_failed}+0x40"
    firing = [{"labels": f'{{alertname="Draftgate{alert}"}}', "value": 1}] if alert else []
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    case = {
        "interval": "1m",
        "input_series": [
            {"series": f"draftgate_{name}", "values": each} for name, each in series.items()
        ],
        "promql_expr_test": [{"expr": query, "eval_time": "35m", "exp_samples": firing}],
    }
    path = tmp_path / "test.yml"
    path.write_text(json.dumps({"rule_files": [str(DEPLOY / "alerts.yml")], "tests": [case]}))
    run = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
