# Alert rules for Prometheus. The thresholds are starting points; see prometheus.rst.
#
# Every web process reports one whole namespace, so no rule adds up or merges scrape targets.
groups:
  - name: histostore
    rules:
      - alert: HistostoreDown
        expr: |
          up{job=~"histostore.*"} == 0
          or (up == 0 and on (job, instance) last_over_time(histostore_dropped_runs_total[1d]))
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Redis or the histostore web process is down, so no other rule can fire"

      - alert: HistostoreJobsFailing
        expr: |
          sum without (queue, outcome) (increase(histostore_jobs_total{outcome!="success"}[10m]))
          / (sum without (queue, outcome) (increase(histostore_jobs_total[10m])) >= 20)
          > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.job_class }} attempts fail"

      - alert: HistostoreJobsSlow
        expr: |
          histogram_quantile(
            0.95, sum without (queue) (rate(histostore_job_duration_seconds_bucket[10m]))
          ) > 30
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "p95 of {{ $labels.job_class }} is {{ $value | humanizeDuration }}"

      # A series begins with its first crashes, which increase() cannot see. The second half counts
      # all of a series that is new on a target that is not.
      - alert: HistostoreWorkerCrashLoop
        expr: |
          max without (reason) (
            increase(histostore_worker_restarts_total{reason="crashed"}[15m]) >= 3
            or (
              histostore_worker_restarts_total{reason="crashed"} >= 3
              unless histostore_worker_restarts_total offset 15m
              and on (job, instance) histostore_dropped_runs_total offset 15m
            )
          )
        labels:
          severity: critical
        annotations:
          summary: "Workers of {{ $labels.supervisor }} keep crashing"

      - alert: HistostoreRunsDropped
        expr: increase(histostore_dropped_runs_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Workers could not write some runs to Redis, so counts are low"
