groups:
  - name: gemmtune
    rules:
      - alert: GemmtuneDown
        expr: up{job="gemmtune"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The daemon does not answer. Jobs keep their kernels, and new ones run defaults.

      - alert: GemmtuneDatabaseDown
        expr: gemmtune_database_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The daemon cannot read its database. Its log says why.

      - alert: GemmtuneValidationFailed
        expr: gemmtune_validation_passed == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The latest validation did not pass. `gemmtune status` says why.

      - alert: GemmtuneLookupsSlow
        expr: histogram_quantile(0.99, rate(gemmtune_lookup_seconds_bucket[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of lookups take more than 100 ms.

      - alert: GemmtuneCoverageLow
        expr: >-
          gemmtune_observed_calls_per_second{tuned="false"}
          > ignoring (tuned) gemmtune_observed_calls_per_second{tuned="true"}
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: Most observed calls have no winner. `gemmtune explain` says why.

      - alert: GemmtuneQueueStalled
        expr: >-
          gemmtune_queue_age_seconds > 3600
          unless sum without (outcome, family) (increase(gemmtune_trials_total[30m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A problem has waited for an hour, and no trial has run for 30 minutes.

      - alert: GemmtuneWorkerLost
        expr: gemmtune_worker_state{state="lost"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The worker {{ $labels.worker }} does not come back. `gemmtune status` says why.

      - alert: GemmtuneWorkerDying
        expr: increase(gemmtune_worker_losses_total[1h]) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The worker {{ $labels.worker }} was lost over five times in an hour.

      - alert: GemmtuneWorkerPaused
        expr: >-
          gemmtune_worker_state{state="paused"} == 1
          and ignoring (worker, state) gemmtune_queue_depth > 0
        for: 6h
        labels: {severity: info}
        annotations:
          summary: Problems wait while the GPU of {{ $labels.worker }} is in other use, or throttled.

      - alert: GemmtuneGpuThrottled
        expr: >-
          gemmtune_gpu_throttled == 1
          and ignoring (state) gemmtune_worker_state{state="tuning"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The GPU of {{ $labels.worker }} is throttled while it tunes. Check its cooling.

      - alert: GemmtuneRegression
        expr: gemmtune_regressions > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A recheck found winners over 10% slower than at first. `gemmtune status` lists them.

      - alert: GemmtuneStaleWinners
        expr: gemmtune_stale_winners > 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: An upgrade voided winners, which have not been tuned again.

      - alert: GemmtuneWrongCandidate
        expr: increase(gemmtune_trials_total{outcome="wrong"}[1h]) > 0
        for: 1m
        labels: {severity: info}
        annotations:
          summary: A {{ $labels.family }} candidate gave a wrong result, and was rejected.
