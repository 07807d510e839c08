"""Every panel of the dashboard, against planted series whose right reading is known."""

import json
import re
import subprocess

from support.cluster import ROOT
from support.operations import documented_metrics

DASHBOARD = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
RUN = 'team="t", run="r", host="h"'


def pair(first, second, labels=""):
    """The series of two workers."""
    return {f'instance="a"{labels}': first, f'instance="b"{labels}': second}


def histogram(name, low, high, seconds):
    """Ten observations a second of `seconds` each, between these bounds."""
    buckets = {f'le="{low}"': 0, f'le="{high}"': 10, 'le="+Inf"': 10}
    return {f"{name}_bucket": buckets, f"{name}_sum": 10 * seconds, f"{name}_count": 10}


# A counter's value is its growth in a second.
PLANTED = {
    "job_wait_ratio": {'job_id="a"': 0.25, 'job_id="b"': 0.5},
    "bottleneck": {'resource="cpu"': 1, 'resource="none"': 0},
    "desired_workers": 7,
    "workers": {'state="serving"': 5, 'state="draining"': 1},
    "run_wait_ratio": {f'{RUN}, job_id="a"': 0.25, f'{RUN}, job_id="b"': 0.5},
    "run_needed_workers": {f'{RUN}, job_id="a"': 2, f'{RUN}, job_id="b"': 3},
    "run_cpu_seconds": {f'{RUN}, job_id="a"': 20, f'{RUN}, job_id="b"': 30},
    "run_read_bytes": {f'{RUN}, job_id="a"': 200, f'{RUN}, job_id="b"': 300},
    "fleet_set_aside": {'worker="w", cause="faulty"': 1},
    "old_token_clients": {'team="t"': 4},
    "opening_runs": 2,
    "job_records_per_second": {'job_id="a"': 100, 'job_id="b"': 200},
    "job_demand_records_per_second": {'job_id="a"': 400, 'job_id="b"': 500},
    "job_needed_workers": {'job_id="a"': 2, 'job_id="b"': 3},
    "rank_wait_ratio": {'rank="0"': 0.125},
    "rank_prefetch_fill_ratio": {'rank="0"': 0.25, 'rank="1"': 0.75},
    "worker_sent_bytes_total": pair(1000, 2000),
    "trainer_received_bytes_total": 12_000,
    "jobs": {'state="running"': 2},
    "trainers": 16,
    "fleet_busy_ratio": {'worker="a"': 0.5, 'worker="b"': 1},
    "fleet_storage_wait_ratio": {'worker="a"': 0.25, 'worker="b"': 0},
    "fleet_records_per_second": {'worker="a"': 120},
    "worker_stage_seconds_total": pair(1, 2, ', stage="resize"'),
    **histogram("worker_batch_duration_seconds", 0.5, 1, 0.75),
    "process_resident_bytes": pair(300, 100) | {'instance="dispatcher"': 900},
    "worker_memory_budget_bytes": pair(400, 400),
    "worker_batch_memory_bytes": pair(10, 50),
    "worker_batch_budget_bytes": pair(100, 100),
    "worker_credit_stalls_total": pair(3, 4),
    "storage_read_bytes_total": pair(5000, 6000),
    **histogram("storage_request_duration_seconds", 1, 2, 1.5),
    "storage_requests_total": pair(40, 40),
    "storage_retries_total": pair(1, 2),
    "storage_throttles_total": pair(2, 3),
    "storage_hedges_total": pair(3, 4),
    "workers_lost_total": 1,
    "trainer_reassigned_batches_total": 2,
    "worker_failed_batches_total": pair(1, 2),
    "trainer_skipped_records_total": 4,
    "refused_calls_total": pair(2, 3),
    "worker_spill_used_bytes": pair(10, 20),
    "worker_spill_budget_bytes": pair(50, 50),
    "worker_spill_written_bytes_total": pair(6, 7),
    "worker_spill_read_bytes_total": pair(8, 9),
    "worker_peer_sent_bytes_total": pair(11, 12),
    "worker_lost_owners_total": pair(1, 0),
}
# For each query of a panel, the sum of what it draws. Increases are over a minute.
SHOWN = {
    "Are trainers starved?": [0.5],
    "Is it CPU, storage or network?": [1],
    "How many workers are needed?": [7, 5],
    "Waiting, by job": [0.75],
    "Bottleneck": [1],
    "Workers": [7, 5, 1],
    "Waiting, by run": [0.5],
    "Workers needed, by run": [5],
    "Workers set aside": [1],
    "CPU time, by run": [50],
    "Bytes read, by run": [500],
    "Old tokens and opening runs": [4, 2],
    "Records taken and wanted": [300, 900],
    "Ranks that wait most": [0.125],
    "Prefetch fill": [0.5, 0.25],
    "Network": [3000, 12_000],
    "Workers needed, by job": [5],
    "Jobs and ranks": [2, 16],
    "Threads": [0.75, 0.5, 1, 0.125],
    "Threads, by stage": [3],
    "Time to make a batch": [0.75, 0.995],
    "Memory against budget": [0.75, 0.5],
    "Credit stalls": [7],
    "Records made": [120],
    "Storage reads": [11_000],
    "Storage latency": [1.5, 1.99],
    "Storage requests": [80, 3, 5, 7],
    "Faults": [60, 120, 180, 240, 300],
    "Spill against budget": [20, 50],
    "Spill traffic": [13, 17],
    "Between workers": [23],
    "Owners lost": [60],
}


def planted_series():
    """With those of another service, which no panel may count."""
    for name, values in PLANTED.items():
        for labels, value in values.items() if isinstance(values, dict) else [("", values)]:
            is_counter = re.search("_(total|bucket|sum|count)$", name)
            for job, own in [("forebay", value), ("other", 1e6)]:
                series = f'forebay_{name}{{namespace="ml", job="{job}", {labels}}}'
                yield {
                    "series": series,
                    "values": f"0+{10 * own}x30" if is_counter else f"{own}x30",
                }


def test_every_panel_shows_the_planted_value(tmp_path):
    checks = []
    for panel in (own for own in DASHBOARD["panels"] if own["type"] != "row"):
        for target, value in zip(panel["targets"], SHOWN[panel["title"]], strict=True):
            query = target["expr"].replace("$namespace", "ml").replace("$job", "forebay")
            query = f"round(1000 * sum({query.replace('$__rate_interval', '1m')}))"
            samples = [{"labels": "{}", "value": round(1000 * value)}]
            checks.append({"expr": query, "eval_time": "4m", "exp_samples": samples})
    test = {"interval": "10s", "input_series": [*planted_series()], "promql_expr_test": checks}
    (tmp_path / "panels.yaml").write_text(json.dumps({"tests": [test]}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "panels.yaml"], check=True)
    names = {"forebay_" + re.sub("_(bucket|sum|count)$", "", name) for name in PLANTED}
    assert names <= set(documented_metrics())
