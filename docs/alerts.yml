# Alert rules for Prometheus. The thresholds are starting points; see prometheus.rst.
#
# Every web process reports the whole fleet, so each rule first keeps one copy of a series
# (the inner max) and only then adds up.
groups:
  - name: histostore
    rules:
      - alert: HistostoreJobsFailing
        expr: |
          sum by (job_class) (
            max by (job_class, queue, outcome) (
              increase(histostore_jobs_total{outcome!="success"}[10m])
            )
          )
          /
          (
            sum by (job_class) (
              max by (job_class, queue, outcome) (increase(histostore_jobs_total[10m]))
            ) >= 20
          )
          > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.job_class }} attempts fail"

      - alert: HistostoreJobsSlow
        expr: |
          histogram_quantile(
            0.95,
            sum by (job_class, le) (
              max by (job_class, queue, le) (rate(histostore_job_duration_seconds_bucket[10m]))
            )
          ) > 30
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "p95 of {{ $labels.job_class }} is {{ $value | humanizeDuration }}"

      - alert: HistostoreWorkerCrashLoop
        expr: |
          max by (supervisor, queue_group) (
            increase(histostore_worker_restarts_total{reason="crashed"}[15m])
          ) >= 3
        labels:
          severity: critical
        annotations:
          summary: "Workers of {{ $labels.supervisor }} keep crashing"

      - alert: HistostoreRunsDropped
        expr: max(increase(histostore_dropped_runs_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "Workers could not write some runs to Redis, so counts are low"
