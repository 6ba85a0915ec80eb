# Alert rules for Prometheus. See prometheus.rst.
#
# Every web process reports one whole namespace, so no rule adds up or merges scrape targets.
groups:
  - name: histostore
    rules:
      - alert: HistostoreDown
        expr: |
          up{job=~"histostore.*"} == 0
          or (up == 0 and on (job, instance) last_over_time(histostore_dropped_runs_total[1d]))
          or (group by (job) (last_over_time(histostore_dropped_runs_total[1d]))
            unless on (job) (up or histostore_dropped_runs_total))
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Redis or the histostore web process is down, so no other rule can fire"

      - alert: HistostoreProblem
        expr: histostore_problem unless histostore_problem_muted
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.subject }}: {{ $labels.kind }}"

      - alert: HistostoreBlind
        expr: histostore_has_recent_data == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "No worker is reporting, so the absence of problems tells nothing"

      - alert: HistostoreNotChecking
        expr: |
          time() - histostore_last_check_timestamp_seconds > 300
          or (histostore_has_recent_data unless histostore_last_check_timestamp_seconds)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "No checker is running, so incidents are not being recorded"

      - alert: HistostoreRunsDropped
        expr: increase(histostore_dropped_runs_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Workers could not write some runs to Redis, so counts are low"
