# For Prometheus's rule_files. The two quality thresholds are starting points: set each somewhat above
# what your own traffic shows under the setting that you calibrated.
groups:
  - name: draftgate
    rules:
      - alert: DraftgateRelaxedShareHigh
        expr: |
          sum by (job, verifier) (increase(draftgate_relaxed_tokens_total[15m]))
            / (sum by (job, verifier) (increase(draftgate_output_tokens_total[15m])) > 2000)
            > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 10% of {{ $labels.verifier }}'s tokens are ones that the target would not have given"

      - alert: DraftgateRelaxedTokensUnlikely
        expr: |
          sum by (job, verifier) (increase(draftgate_relaxed_surprise_total[15m]))
            / (sum by (job, verifier) (increase(draftgate_relaxed_tokens_total[15m])) > 100)
            > 4
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The target's mean log-probability of {{ $labels.verifier }}'s relaxed tokens is under -4"

      # With a large batch the server stops drafting by itself, and rightly.
      - alert: DraftgateSpeculationStopped
        expr: |
          sum by (job, instance) (increase(draftgate_drafted_by_total[15m]))
            / (sum by (job, instance) (increase(draftgate_rounds_total[15m])) > 2000)
            < 0.1
          and
          sum by (job, instance) (rate(draftgate_batch_size_sum[15m]))
            / sum by (job, instance) (rate(draftgate_batch_size_count[15m]))
            < 3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} hardly drafts, though its batches are small"

      - alert: DraftgateReloadFailed
        expr: max by (job, instance) (draftgate_reload_failed) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a new policy or keys, and still has the old ones"

      - alert: DraftgateLogLinesLost
        expr: sum by (job, instance) (increase(draftgate_request_log_lost_total[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write its request log"

      - alert: DraftgateRequestsFailing
        expr: |
          sum by (job, instance) (increase(draftgate_failures_total[5m]))
            + sum by (job, instance) (increase(draftgate_refusals_total{reason="unhealthy"}[5m]))
            > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} keeps failing requests"
