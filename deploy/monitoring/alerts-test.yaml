# promtool test rules deploy/monitoring/alerts-test.yaml
# Each check lists every alert that fires, so it also shows that the others are silent.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a healthy service, beside a target that is not Forebay's
    interval: 1m
    input_series:
      - { series: 'forebay_build_info{job="f"}', values: 1x60 }
      - { series: 'up{job="f"}', values: 1x60 }
      - { series: 'up{job="other"}', values: 0x60 }
      - { series: 'forebay_desired_workers{job="f"}', values: 21x60 }
      - { series: 'forebay_workers{job="f", state="serving"}', values: 20x60 }
      - { series: 'forebay_job_wait_ratio{job="f", job_id="a"}', values: 0.04x60 }
      - { series: 'forebay_bottleneck{job="f", resource="none"}', values: 1x60 }
      - { series: 'forebay_bottleneck{job="f", resource="storage"}', values: 0x60 }
      - { series: 'forebay_jobs{job="f", state="running"}', values: 1x60 }
      - { series: 'forebay_jobs{job="f", state="failed"}', values: 0x60 }
      - { series: 'forebay_worker_ready{job="f"}', values: 1x60 }
      - { series: 'forebay_process_resident_bytes{job="f"}', values: 120x60 }
      - { series: 'forebay_worker_memory_budget_bytes{job="f"}', values: 100x60 }
      - { series: 'forebay_worker_spill_used_bytes{job="f"}', values: 80x60 }
      - { series: 'forebay_worker_spill_budget_bytes{job="f"}', values: 100x60 }
      - { series: 'forebay_worker_lost_owners_total{job="f"}', values: 5x60 }
      - { series: 'forebay_storage_requests_total{job="f"}', values: 0+1000x60 }
      - { series: 'forebay_storage_retries_total{job="f"}', values: 0+10x60 }
      - { series: 'forebay_storage_throttles_total{job="f"}', values: 0+10x60 }
      - { series: 'forebay_workers_lost_total{job="f"}', values: 5x60 }
      - { series: 'forebay_trainer_skipped_records_total{job="f"}', values: 5x60 }
      - { series: 'forebay_refused_calls_total{job="f"}', values: 5x60 }
    promql_expr_test:
      - { expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 30m, exp_samples: [] }

  - name: the dispatcher goes, and its workers wait for it
    interval: 1m
    input_series:
      - { series: 'forebay_build_info{job="f", instance="w"}', values: 1x30 }
      - { series: 'forebay_worker_ready{job="f"}', values: 1x4 0x25 }
      - { series: 'forebay_desired_workers{job="f"}', values: 1x4 stale }
    promql_expr_test:
      - { expr: *firing, eval_time: 6m, exp_samples: [] }
      - { expr: *firing, eval_time: 7m, exp_samples: [{ labels: '{alertname="ForebayDispatcherDown"}', value: 1 }] }
      - { expr: *firing, eval_time: 25m, exp_samples: [{ labels: '{alertname="ForebayDispatcherDown"}', value: 1 }] }

  - name: every server fails, and is later uninstalled
    interval: 1m
    input_series:
      - { series: 'forebay_build_info{job="f"}', values: 1x4 stale }
      - { series: 'forebay_desired_workers{job="f"}', values: 1x4 stale }
      - { series: 'up{job="f"}', values: 1x4 0x9 stale }
    promql_expr_test:
      - { expr: *firing, eval_time: 10m, exp_samples: [{ labels: '{alertname="ForebayDispatcherDown"}', value: 1 }] }
      - { expr: *firing, eval_time: 16m, exp_samples: [] }

  - name: no workers matter only when some are wanted
    interval: 1m
    input_series:
      - { series: 'forebay_workers{job="f", state="serving"}', values: 0x40 }
      - { series: 'forebay_desired_workers{job="f"}', values: 0x9 1x30 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - { expr: *firing, eval_time: 12m, exp_samples: [{ labels: '{alertname="ForebayNoWorkers"}', value: 1 }] }
      - { expr: *firing, eval_time: 35m, exp_samples: [{ labels: '{alertname="ForebayNoWorkers"}', value: 1 }] }

  - name: a slow start passes, and lasting starvation does not
    interval: 1m
    input_series:
      - { series: 'forebay_job_wait_ratio{job="f", job_id="a"}', values: 0.9x4 0x9 0.3x20 }
      - { series: 'forebay_job_wait_ratio{job="f", job_id="b"}', values: 0x35 }
    promql_expr_test:
      - { expr: *firing, eval_time: 12m, exp_samples: [] }
      - { expr: *firing, eval_time: 20m, exp_samples: [] }
      - { expr: *firing, eval_time: 28m, exp_samples: [{ labels: '{alertname="ForebayTrainersStarved"}', value: 1 }] }

  - name: the pool stays below the need
    interval: 1m
    input_series:
      - { series: 'forebay_desired_workers{job="f"}', values: 12x30 }
      - { series: 'forebay_workers{job="f", state="serving"}', values: 8x19 12x10 }
    promql_expr_test:
      - { expr: *firing, eval_time: 14m, exp_samples: [] }
      - { expr: *firing, eval_time: 16m, exp_samples: [{ labels: '{alertname="ForebayTooFewWorkers"}', value: 1 }] }
      - { expr: *firing, eval_time: 21m, exp_samples: [] }

  - name: storage is the bottleneck, with pauses
    interval: 1m
    input_series:
      - { series: 'forebay_bottleneck{job="f", resource="storage"}', values: 1x4 0 1x4 0 1x4 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - { expr: *firing, eval_time: 13m, exp_samples: [{ labels: '{alertname="ForebayStorageBound"}', value: 1 }] }

  - name: the network is the bottleneck
    interval: 1m
    input_series:
      - { series: 'forebay_bottleneck{job="f", resource="network"}', values: 1x15 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - { expr: *firing, eval_time: 11m, exp_samples: [{ labels: '{alertname="ForebayNetworkBound"}', value: 1 }] }

  - name: storage fails
    interval: 1m
    input_series:
      - { series: 'forebay_storage_requests_total{job="f"}', values: 0+100x20 }
      - { series: 'forebay_storage_retries_total{job="f"}', values: 0+10x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - { expr: *firing, eval_time: 12m, exp_samples: [{ labels: '{alertname="ForebayStorageFaults"}', value: 1 }] }

  - name: storage throttles
    interval: 1m
    input_series:
      - { series: 'forebay_storage_requests_total{job="f"}', values: 0+100x20 }
      - { series: 'forebay_storage_retries_total{job="f"}', values: 0x20 }
      - { series: 'forebay_storage_throttles_total{job="f"}', values: 0+10x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 12m, exp_samples: [{ labels: '{alertname="ForebayStorageFaults"}', value: 1 }] }

  - name: one lost worker passes, and several do not
    interval: 1m
    input_series:
      - { series: 'forebay_workers_lost_total{job="f"}', values: 0x19 1x19 2 3 4x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 25m, exp_samples: [] }
      - { expr: *firing, eval_time: 43m, exp_samples: [{ labels: '{alertname="ForebayWorkersLost"}', value: 1 }] }
      - { expr: *firing, eval_time: 60m, exp_samples: [] }

  - name: a worker cannot register
    interval: 1m
    input_series:
      - { series: 'forebay_worker_ready{job="f", instance="a"}', values: 0x15 }
      - { series: 'forebay_worker_ready{job="f", instance="b"}', values: 1x15 }
      - { series: 'forebay_desired_workers{job="f"}', values: 1x15 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - { expr: *firing, eval_time: 11m, exp_samples: [{ labels: '{alertname="ForebayWorkerNotRegistered"}', value: 1 }] }

  - name: a worker nears its limit, and the dispatcher has no budget
    interval: 1m
    input_series:
      - { series: 'forebay_process_resident_bytes{job="f", instance="w"}', values: 160x10 }
      - { series: 'forebay_worker_memory_budget_bytes{job="f", instance="w"}', values: 100x10 }
      - { series: 'forebay_process_resident_bytes{job="f", instance="d"}', values: 900x10 }
    promql_expr_test:
      - { expr: *firing, eval_time: 4m, exp_samples: [] }
      - { expr: *firing, eval_time: 6m, exp_samples: [{ labels: '{alertname="ForebayWorkerMemoryHigh"}', value: 1 }] }

  - name: a spill folder fills for a while, and then stays full, beside one that is unused
    interval: 1m
    input_series:
      - { series: 'forebay_worker_spill_used_bytes{job="f", instance="a"}', values: 99x9 20x9 99x29 20x9 }
      - { series: 'forebay_worker_spill_budget_bytes{job="f", instance="a"}', values: 100x60 }
      - { series: 'forebay_worker_spill_used_bytes{job="f", instance="b"}', values: 0x60 }
      - { series: 'forebay_worker_spill_budget_bytes{job="f", instance="b"}', values: 0x60 }
    promql_expr_test:
      - { expr: *firing, eval_time: 16m, exp_samples: [] }
      - { expr: *firing, eval_time: 35m, exp_samples: [] }
      - { expr: *firing, eval_time: 45m, exp_samples: [{ labels: '{alertname="ForebaySpillNearlyFull"}', value: 1 }] }
      - { expr: *firing, eval_time: 55m, exp_samples: [] }

  - name: many workers lose one owner at once, and later owners keep being lost
    interval: 1m
    input_series:
      - { series: 'forebay_worker_lost_owners_total{job="f"}', values: 0 50x23 51+1x24 75x10 }
    promql_expr_test:
      - { expr: *firing, eval_time: 3m, exp_samples: [] }
      - { expr: *firing, eval_time: 20m, exp_samples: [] }
      - { expr: *firing, eval_time: 45m, exp_samples: [{ labels: '{alertname="ForebayOwnersLost"}', value: 1 }] }
      - { expr: *firing, eval_time: 58m, exp_samples: [] }

  - name: a job fails and is closed
    interval: 1m
    input_series:
      - { series: 'forebay_jobs{job="f", state="failed"}', values: 0 0 1 0x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 1m, exp_samples: [] }
      - { expr: *firing, eval_time: 8m, exp_samples: [{ labels: '{alertname="ForebayJobFailed"}', value: 1 }] }
      - { expr: *firing, eval_time: 14m, exp_samples: [] }

  - name: batches fail
    interval: 1m
    input_series:
      - { series: 'forebay_worker_failed_batches_total{job="f"}', values: 0x4 2x30 }
    promql_expr_test:
      - { expr: *firing, eval_time: 4m, exp_samples: [] }
      - { expr: *firing, eval_time: 6m, exp_samples: [{ labels: '{alertname="ForebayBatchesFailed"}', value: 1 }] }
      - { expr: *firing, eval_time: 25m, exp_samples: [] }

  - name: records are skipped
    interval: 1m
    input_series:
      - { series: 'forebay_trainer_skipped_records_total{job="f"}', values: 0x4 2x30 }
    promql_expr_test:
      - { expr: *firing, eval_time: 4m, exp_samples: [] }
      - { expr: *firing, eval_time: 6m, exp_samples: [{ labels: '{alertname="ForebayRecordsSkipped"}', value: 1 }] }
      - { expr: *firing, eval_time: 25m, exp_samples: [] }

  - name: one wrong token passes, and a stream of them does not
    interval: 1m
    input_series:
      - { series: 'forebay_refused_calls_total{job="f"}', values: 0 1x19 2+1x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 12m, exp_samples: [] }
      - { expr: *firing, eval_time: 35m, exp_samples: [{ labels: '{alertname="ForebayCallsRefused"}', value: 1 }] }

  - name: workers are set aside, one of them only for a moment
    interval: 1m
    input_series:
      - { series: 'forebay_fleet_set_aside{job="f", worker="a", cause="faulty"}', values: 1x20 }
      - { series: 'forebay_fleet_set_aside{job="f", worker="b", cause="straggler"}', values: 1x2 stale }
      - { series: 'forebay_fleet_set_aside{job="f", worker="c", cause="straggler"}', values: _x9 1x10 }
    promql_expr_test:
      - { expr: *firing, eval_time: 8m, exp_samples: [{ labels: '{alertname="ForebayWorkerFaulty"}', value: 1 }] }
      - expr: *firing
        eval_time: 18m
        exp_samples:
          - { labels: '{alertname="ForebayWorkerFaulty"}', value: 1 }
          - { labels: '{alertname="ForebayStraggler"}', value: 1 }

  - name: a token is being replaced, and one trainer is left behind
    interval: 1m
    input_series:
      - { series: 'forebay_old_token_clients{job="f", team="vision"}', values: 9x5 1x70 }
    promql_expr_test:
      - { expr: *firing, eval_time: 30m, exp_samples: [] }
      - { expr: *firing, eval_time: 70m, exp_samples: [{ labels: '{alertname="ForebayOldTokenInUse"}', value: 1 }] }
