# Prometheus alert rules. docs/alerts.md says what to do about each.
# A service is one `job` in one `namespace`. The chart narrows each job!="" to its own release.
groups:
  - name: forebay
    rules:
      - alert: ForebayDispatcherDown
        # Nothing fires once every target has gone, as after an uninstall.
        expr: |
          group by (namespace, job) (last_over_time(forebay_build_info{job!=""}[1d]))
          and group by (namespace, job) (up{job!=""} or forebay_build_info{job!=""})
          unless group by (namespace, job) (forebay_desired_workers{job!=""})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The dispatcher of {{ $labels.job }} is not answering

      - alert: ForebayNoWorkers
        expr: |
          max by (namespace, job) (forebay_workers{job!="", state="serving"}) == 0
          and max by (namespace, job) (forebay_desired_workers{job!=""}) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Trainers are waiting, and {{ $labels.job }} has no workers

      - alert: ForebayTrainersStarved
        expr: max by (namespace, job, job_id) (avg_over_time(forebay_job_wait_ratio{job!=""}[2m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Job {{ $labels.job_id }} waits for input {{ $value | humanizePercentage }} of the time

      - alert: ForebayTooFewWorkers
        # An HPA ignores a difference of up to 10%.
        expr: |
          max by (namespace, job) (forebay_desired_workers{job!=""})
          > 1.1 * (max by (namespace, job) (forebay_workers{job!="", state="serving"}) > 0)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} needs {{ $value }} workers, and has fewer"

      - alert: ForebayStorageBound
        expr: max by (namespace, job) (avg_over_time(forebay_bottleneck{job!="", resource="storage"}[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Storage is holding back the trainers of {{ $labels.job }}

      - alert: ForebayNetworkBound
        expr: max by (namespace, job) (avg_over_time(forebay_bottleneck{job!="", resource="network"}[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The network is holding back the trainers of {{ $labels.job }}

      - alert: ForebayStorageFaults
        expr: |
          sum by (namespace, job) (rate(forebay_storage_retries_total{job!=""}[5m]))
          / sum by (namespace, job) (rate(forebay_storage_requests_total{job!=""}[5m])) > 0.05
          or
          sum by (namespace, job) (rate(forebay_storage_throttles_total{job!=""}[5m]))
          / sum by (namespace, job) (rate(forebay_storage_requests_total{job!=""}[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Storage fails or throttles {{ $value | humanizePercentage }} of the requests of {{ $labels.job }}

      - alert: ForebayWorkersLost
        expr: round(sum by (namespace, job) (increase(forebay_workers_lost_total{job!=""}[15m]))) >= 3
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} workers of {{ $labels.job }} have left without draining in 15 minutes"

      - alert: ForebayWorkerFaulty
        expr: max by (namespace, job, worker) (forebay_fleet_set_aside{job!="", cause="faulty"})
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Worker {{ $labels.worker }} cannot make batches that others can, and is set aside

      - alert: ForebayStraggler
        expr: max by (namespace, job, worker) (forebay_fleet_set_aside{job!="", cause="straggler"})
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Worker {{ $labels.worker }} held up trainers, and is set aside

      - alert: ForebayWorkerNotRegistered
        # Without a dispatcher this is true of every worker, and has an alert of its own.
        expr: |
          forebay_worker_ready{job!=""} == 0
          and on (namespace, job) forebay_desired_workers{job!=""}
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Worker {{ $labels.instance }} runs, but is not registered or is set aside as faulty

      - alert: ForebayWorkerMemoryHigh
        # The default budget is 60% of a container's limit, so this is 90% of that limit.
        expr: forebay_process_resident_bytes{job!=""} / forebay_worker_memory_budget_bytes{job!=""} > 1.5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Worker {{ $labels.instance }} uses {{ $value | humanizePercentage }} of its memory budget

      - alert: ForebaySpillNearlyFull
        # The budget is 0 until the folder has been found to work.
        expr: |
          avg_over_time(forebay_worker_spill_used_bytes{job!=""}[5m])
          / (forebay_worker_spill_budget_bytes{job!=""} > 0) > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The spill folder of worker {{ $labels.instance }} is {{ $value | humanizePercentage }} full

      - alert: ForebayOwnersLost
        # One worker that goes is counted by every other at once, so only lasting losses matter.
        expr: sum by (namespace, job) (rate(forebay_worker_lost_owners_total{job!=""}[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Workers of {{ $labels.job }} keep failing to get records from each other

      - alert: ForebayJobFailed
        expr: max by (namespace, job) (max_over_time(forebay_jobs{job!="", state="failed"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A job of {{ $labels.job }} has failed

      - alert: ForebayBatchesFailed
        expr: round(sum by (namespace, job) (increase(forebay_worker_failed_batches_total{job!=""}[15m]))) > 0
        labels: { severity: info }
        annotations:
          summary: Workers of {{ $labels.job }} could not make {{ $value }} batches in 15 minutes

      - alert: ForebayRecordsSkipped
        expr: round(sum by (namespace, job) (increase(forebay_trainer_skipped_records_total{job!=""}[15m]))) > 0
        labels: { severity: info }
        annotations:
          summary: Trainers of {{ $labels.job }} have skipped {{ $value }} bad records in 15 minutes

      - alert: ForebayCallsRefused
        expr: sum by (namespace, job) (rate(forebay_refused_calls_total{job!=""}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Something keeps calling {{ $labels.job }} without the token or a certificate

      - alert: ForebayOldTokenInUse
        expr: max by (namespace, job, team) (forebay_old_token_clients{job!=""}) > 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "{{ $value }} clients of {{ $labels.job }} still have an old token {{ $labels.team }}"
