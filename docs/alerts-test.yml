# promtool test rules docs/alerts-test.yml
rule_files:
  - alerts.yml

tests:
  - name: failures and retries alert, unless they are rare or the class has few runs
    interval: 1m
    input_series:
      - series: histostore_jobs_total{job_class="mail",queue="a",outcome="success"}
        values: 0+90x30
      - series: histostore_jobs_total{job_class="mail",queue="a",outcome="failure"}
        values: 0+4x30
      - series: histostore_jobs_total{job_class="mail",queue="b",outcome="retry"}
        values: 0+6x30
      - series: histostore_jobs_total{job_class="healthy",queue="a",outcome="success"}
        values: 0+99x30
      - series: histostore_jobs_total{job_class="healthy",queue="a",outcome="failure"}
        values: 0+1x30
      # Ten runs in ten minutes, which two web processes must not turn into twenty.
      - series: histostore_jobs_total{job_class="rare",queue="a",outcome="failure",instance="1"}
        values: 0+1x30
      - series: histostore_jobs_total{job_class="rare",queue="a",outcome="failure",instance="2"}
        values: 0+1x30
    alert_rule_test:
      - eval_time: 3m
        alertname: HistostoreJobsFailing
      - eval_time: 20m
        alertname: HistostoreJobsFailing
        exp_alerts:
          - exp_labels: {job_class: mail, severity: warning}
            exp_annotations: {summary: 10% of mail attempts fail}

  - name: a slow tail alerts
    interval: 1m
    input_series:
      - series: histostore_job_duration_seconds_bucket{job_class="export",queue="a",le="30.0"}
        values: 0+91x30
      - series: histostore_job_duration_seconds_bucket{job_class="export",queue="a",le="45.0"}
        values: 0+100x30
      - series: histostore_job_duration_seconds_bucket{job_class="export",queue="a",le="+Inf"}
        values: 0+100x30
      - series: histostore_job_duration_seconds_bucket{job_class="mail",queue="a",le="30.0"}
        values: 0+99x30
      - series: histostore_job_duration_seconds_bucket{job_class="mail",queue="a",le="45.0"}
        values: 0+100x30
      - series: histostore_job_duration_seconds_bucket{job_class="mail",queue="a",le="+Inf"}
        values: 0+100x30
    alert_rule_test:
      - eval_time: 20m
        alertname: HistostoreJobsSlow
        exp_alerts:
          - exp_labels: {job_class: export, severity: warning}
            exp_annotations: {summary: p95 of export is 36.67s}

  - name: repeated crashes alert, and one crash or routine recycling does not
    interval: 1m
    input_series:
      - series: histostore_worker_restarts_total{supervisor="celery",queue_group="a",reason="crashed"}
        values: 1+1x10 11x30
      - series: histostore_worker_restarts_total{supervisor="rq",queue_group="a",reason="crashed"}
        values: 1x5 2x35
      - series: histostore_worker_restarts_total{supervisor="rq",queue_group="a",reason="max_jobs"}
        values: 0+5x40
    alert_rule_test:
      - eval_time: 10m
        alertname: HistostoreWorkerCrashLoop
        exp_alerts:
          - exp_labels: {supervisor: celery, queue_group: a, severity: critical}
            exp_annotations: {summary: Workers of celery keep crashing}
      - eval_time: 30m
        alertname: HistostoreWorkerCrashLoop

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

  - name: a busy, healthy namespace does not hide the same class failing in another
    interval: 1m
    input_series:
      - series: histostore_jobs_total{job_class="mail",queue="a",outcome="success",instance="eu"}
        values: 0+9000x30
      - series: histostore_jobs_total{job_class="mail",queue="a",outcome="failure",instance="us"}
        values: 0+10x30
    alert_rule_test:
      - eval_time: 20m
        alertname: HistostoreJobsFailing
        exp_alerts:
          - exp_labels: {job_class: mail, instance: us, severity: warning}
            exp_annotations: {summary: 100% of mail attempts fail}

  - name: a first burst of crashes alerts, and old crashes on a new target do not
    interval: 1m
    input_series:
      - series: histostore_dropped_runs_total{instance="old"}
        values: 0x60
      - series: histostore_worker_restarts_total{supervisor="rq",reason="crashed",instance="old"}
        values: _x20 5x40
      - series: histostore_dropped_runs_total{instance="new"}
        values: _x20 0x40
      - series: histostore_worker_restarts_total{supervisor="rq",reason="crashed",instance="new"}
        values: _x20 70x40
    alert_rule_test:
      - eval_time: 22m
        alertname: HistostoreWorkerCrashLoop
        exp_alerts:
          - exp_labels: {supervisor: rq, instance: old, severity: critical}
            exp_annotations: {summary: Workers of rq keep crashing}
      - eval_time: 40m
        alertname: HistostoreWorkerCrashLoop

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
