# promtool test rules alerts.test.yml
#
# Each alert fires for the daemon `ill`, never for the daemon `well`, and not before its time.
rule_files:
  - alerts.yml

tests:
  - interval: 1m
    input_series:
      - series: up{job="gemmtune", instance="ill"}
        values: 0+0x480
      - series: up{job="gemmtune", instance="well"}
        values: 1+0x480
    alert_rule_test:
      - {alertname: GemmtuneDown, eval_time: 4m}
      - alertname: GemmtuneDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: gemmtune, instance: ill, severity: critical}
            exp_annotations:
              summary: The daemon does not answer. Jobs keep their kernels, and new ones run defaults.

  - interval: 1m
    input_series:
      - series: gemmtune_database_up{job="gemmtune", instance="ill"}
        values: 0+0x480
      - series: gemmtune_database_up{job="gemmtune", instance="well"}
        values: 1+0x480
    alert_rule_test:
      - {alertname: GemmtuneDatabaseDown, eval_time: 4m}
      - alertname: GemmtuneDatabaseDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: gemmtune, instance: ill, severity: critical}
            exp_annotations:
              summary: The daemon cannot read its database. Its log says why.

  - interval: 1m
    input_series:
      - series: gemmtune_validation_passed{job="gemmtune", instance="ill"}
        values: 0+0x480
      - series: gemmtune_validation_passed{job="gemmtune", instance="well"}
        values: 1+0x480
    alert_rule_test:
      - {alertname: GemmtuneValidationFailed, eval_time: 0m}
      - alertname: GemmtuneValidationFailed
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: gemmtune, instance: ill, severity: critical}
            exp_annotations:
              summary: The latest validation did not pass. `gemmtune status` says why.

  - interval: 1m
    input_series:
      - series: gemmtune_lookup_seconds_bucket{job="gemmtune", instance="ill", le="0.1"}
        values: 0+95x60
      - series: gemmtune_lookup_seconds_bucket{job="gemmtune", instance="ill", le="1.0"}
        values: 0+100x60
      - series: gemmtune_lookup_seconds_bucket{job="gemmtune", instance="ill", le="+Inf"}
        values: 0+100x60
      - series: gemmtune_lookup_seconds_bucket{job="gemmtune", instance="well", le="0.1"}
        values: 0+100x60
      - series: gemmtune_lookup_seconds_bucket{job="gemmtune", instance="well", le="1.0"}
        values: 0+100x60
      - series: gemmtune_lookup_seconds_bucket{job="gemmtune", instance="well", le="+Inf"}
        values: 0+100x60
    alert_rule_test:
      - {alertname: GemmtuneLookupsSlow, eval_time: 14m}
      - alertname: GemmtuneLookupsSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: gemmtune, instance: ill, severity: warning}
            exp_annotations:
              summary: Over 1% of lookups take more than 100 ms.

  - interval: 1m
    input_series:
      - series: gemmtune_observed_calls_per_second{job="gemmtune", instance="ill", tuned="false"}
        values: 60+0x480
      - series: gemmtune_observed_calls_per_second{job="gemmtune", instance="ill", tuned="true"}
        values: 40+0x480
      - series: gemmtune_observed_calls_per_second{job="gemmtune", instance="well", tuned="false"}
        values: 40+0x480
      - series: gemmtune_observed_calls_per_second{job="gemmtune", instance="well", tuned="true"}
        values: 60+0x480
    alert_rule_test:
      - {alertname: GemmtuneCoverageLow, eval_time: 119m}
      - alertname: GemmtuneCoverageLow
        eval_time: 121m
        exp_alerts:
          - exp_labels: {job: gemmtune, instance: ill, severity: warning}
            exp_annotations:
              summary: Most observed calls have no winner. `gemmtune explain` says why.

  - interval: 1m
    input_series:
      - series: gemmtune_queue_age_seconds{job="gemmtune", instance="ill"}
        values: 3660+60x60
      - series: gemmtune_trials_total{job="gemmtune", instance="ill", outcome="ok", family="triton"}
        values: 7+0x60
      - series: gemmtune_queue_age_seconds{job="gemmtune", instance="well"}
        values: 3660+60x60
      - series: gemmtune_trials_total{job="gemmtune", instance="well", outcome="ok", family="triton"}
        values: 7+3x60
    alert_rule_test:
      - {alertname: GemmtuneQueueStalled, eval_time: 14m}
      - alertname: GemmtuneQueueStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: gemmtune, instance: ill, severity: warning}
            exp_annotations:
              summary: A problem has waited for an hour, and no trial has run for 30 minutes.

  - interval: 1m
    input_series:
      - series: gemmtune_worker_state{job="gemmtune", instance="ill", worker="cuda:0", state="lost"}
        values: 1+0x480
      - series: gemmtune_worker_state{job="gemmtune", instance="well", worker="cuda:0", state="lost"}
        values: 0+0x480
    alert_rule_test:
      - {alertname: GemmtuneWorkerLost, eval_time: 9m}
      - alertname: GemmtuneWorkerLost
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: gemmtune, instance: ill, severity: warning, worker: "cuda:0", state: lost}
            exp_annotations:
              summary: The worker cuda:0 does not come back. `gemmtune status` says why.

  - interval: 1m
    input_series:
      - series: gemmtune_worker_losses_total{job="gemmtune", instance="ill", worker="cuda:0"}
        values: 0+1x60
      - series: gemmtune_worker_losses_total{job="gemmtune", instance="well", worker="cuda:0"}
        values: 0+0x5 1+0x55
    alert_rule_test:
      - {alertname: GemmtuneWorkerDying, eval_time: 4m}
      - alertname: GemmtuneWorkerDying
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: gemmtune, instance: ill, severity: warning, worker: "cuda:0"}
            exp_annotations:
              summary: The worker cuda:0 was lost over five times in an hour.

  - interval: 1m
    input_series:
      - series: gemmtune_worker_state{job="gemmtune", instance="ill", worker="cuda:0", state="paused"}
        values: 1+0x480
      - series: gemmtune_queue_depth{job="gemmtune", instance="ill"}
        values: 3+0x480
      - series: gemmtune_worker_state{job="gemmtune", instance="well", worker="cuda:0", state="paused"}
        values: 1+0x480
      - series: gemmtune_queue_depth{job="gemmtune", instance="well"}
        values: 0+0x480
    alert_rule_test:
      - {alertname: GemmtuneWorkerPaused, eval_time: 359m}
      - alertname: GemmtuneWorkerPaused
        eval_time: 361m
        exp_alerts:
          - exp_labels: {job: gemmtune, instance: ill, severity: info, worker: "cuda:0", state: paused}
            exp_annotations:
              summary: Problems wait while the GPU of cuda:0 is in other use, or throttled.

  - interval: 1m
    input_series:
      - series: gemmtune_gpu_throttled{job="gemmtune", instance="ill", worker="cuda:0"}
        values: 1+0x480
      - series: gemmtune_worker_state{job="gemmtune", instance="ill", worker="cuda:0", state="tuning"}
        values: 1+0x480
      - series: gemmtune_gpu_throttled{job="gemmtune", instance="well", worker="cuda:0"}
        values: 1+0x480
      - series: gemmtune_worker_state{job="gemmtune", instance="well", worker="cuda:0", state="tuning"}
        values: 0+0x480
    alert_rule_test:
      - {alertname: GemmtuneGpuThrottled, eval_time: 14m}
      - alertname: GemmtuneGpuThrottled
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: gemmtune, instance: ill, severity: warning, worker: "cuda:0"}
            exp_annotations:
              summary: The GPU of cuda:0 is throttled while it tunes. Check its cooling.

  - interval: 1m
    input_series:
      - series: gemmtune_regressions{job="gemmtune", instance="ill"}
        values: 2+0x480
      - series: gemmtune_regressions{job="gemmtune", instance="well"}
        values: 0+0x480
    alert_rule_test:
      - {alertname: GemmtuneRegression, eval_time: 14m}
      - alertname: GemmtuneRegression
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: gemmtune, instance: ill, severity: warning}
            exp_annotations:
              summary: A recheck found winners over 10% slower than at first. `gemmtune status` lists them.

  - interval: 1m
    input_series:
      - series: gemmtune_stale_winners{job="gemmtune", instance="ill"}
        values: 9+0x480
      - series: gemmtune_stale_winners{job="gemmtune", instance="well"}
        values: 9+0x60 0+0x420
    alert_rule_test:
      - {alertname: GemmtuneStaleWinners, eval_time: 359m}
      - alertname: GemmtuneStaleWinners
        eval_time: 361m
        exp_alerts:
          - exp_labels: {job: gemmtune, instance: ill, severity: warning}
            exp_annotations:
              summary: An upgrade voided winners, which have not been tuned again.

  - interval: 1m
    input_series:
      - series: gemmtune_trials_total{job="gemmtune", instance="ill", outcome="wrong", family="triton"}
        values: 0+0x3 1+0x60
      - series: gemmtune_trials_total{job="gemmtune", instance="well", outcome="wrong", family="triton"}
        values: 1+0x60
    alert_rule_test:
      - {alertname: GemmtuneWrongCandidate, eval_time: 0m}
      - alertname: GemmtuneWrongCandidate
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: gemmtune, instance: ill, severity: info, outcome: wrong, family: triton}
            exp_annotations:
              summary: A triton candidate gave a wrong result, and was rejected.
