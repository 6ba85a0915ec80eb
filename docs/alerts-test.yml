# promtool test rules docs/alerts-test.yml
rule_files:
  - alerts.yml

tests:
  - name: a problem alerts unless it is muted in its own namespace
    interval: 1m
    input_series:
      - series: histostore_problem{kind="failing",subject="mail",instance="eu"}
        values: 1x10
      - series: histostore_problem{kind="failing",subject="mail",instance="us"}
        values: 1x10
      - series: histostore_problem_muted{kind="failing",subject="mail",instance="eu"}
        values: 1x10
    alert_rule_test:
      - eval_time: 1m
        alertname: HistostoreProblem
        exp_alerts:
          - exp_labels: {kind: failing, subject: mail, instance: us, severity: critical}
            exp_annotations: {summary: "mail: failing"}

  - name: a fleet that has been dead for three minutes alerts
    interval: 1m
    input_series:
      - series: histostore_has_recent_data
        values: 1x5 0x10
    alert_rule_test:
      - eval_time: 5m
        alertname: HistostoreBlind
      - eval_time: 8m
        alertname: HistostoreBlind
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No worker is reporting, so the absence of problems tells nothing"

  - name: a checker that has stopped alerts, and so does one that never ran
    interval: 1m
    input_series:
      - series: histostore_has_recent_data{instance="stopped"}
        values: 1x30
      - series: histostore_last_check_timestamp_seconds{instance="stopped"}
        values: 0+60x10 600x20
      - series: histostore_has_recent_data{instance="never"}
        values: _x15 1x15
    alert_rule_test:
      - eval_time: 14m
        alertname: HistostoreNotChecking
      - eval_time: 25m
        alertname: HistostoreNotChecking
        exp_alerts:
          - exp_labels: {instance: stopped, severity: warning}
            exp_annotations: &unchecked
              summary: "No checker is running, so incidents are not being recorded"
          - exp_labels: {instance: never, severity: warning}
            exp_annotations: *unchecked

  - name: dropped runs alert
    interval: 1m
    input_series:
      - series: histostore_dropped_runs_total
        values: 0x10 500x10
    alert_rule_test:
      - eval_time: 5m
        alertname: HistostoreRunsDropped
      - eval_time: 15m
        alertname: HistostoreRunsDropped
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Workers could not write some runs to Redis, so counts are low"}

  - name: a failing scrape alerts under any job name, and other programs' do not
    interval: 1m
    input_series:
      - series: up{job="pods",instance="ui"}
        values: 1x5 0x30
      - series: histostore_dropped_runs_total{job="pods",instance="ui"}
        values: 0x5 stale
      - series: up{job="pods",instance="other"}
        values: 1x5 0x30
    alert_rule_test:
      - eval_time: 5m
        alertname: HistostoreDown
      - eval_time: 30m
        alertname: HistostoreDown
        exp_alerts:
          - exp_labels: {job: pods, instance: ui, severity: critical}
            exp_annotations:
              summary: "Redis or the histostore web process is down, so no other rule can fire"

  - name: a target that is no longer discovered alerts, unless another has taken its place
    interval: 1m
    input_series:
      - series: up{job="gone",instance="old"}
        values: 1x5 stale
      - series: histostore_dropped_runs_total{job="gone",instance="old"}
        values: 0x5 stale
      - series: up{job="moved",instance="old"}
        values: 1x5 stale
      - series: histostore_dropped_runs_total{job="moved",instance="old"}
        values: 0x5 stale
      - series: up{job="moved",instance="new"}
        values: _x6 1x30
    alert_rule_test:
      - eval_time: 30m
        alertname: HistostoreDown
        exp_alerts:
          - exp_labels: {job: gone, severity: critical}
            exp_annotations:
              summary: "Redis or the histostore web process is down, so no other rule can fire"
