# The thresholds are starting points. The drift rules need 0.1 images a second on both days.
groups:
  - name: mixserve
    rules:
      - alert: MixserveDown
        expr: >-
          up{job="mixserve"} == 0 or absent(up{job="mixserve"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "mixserve {{ $labels.instance }} cannot be scraped; check the service, the API key and the job name."
      - alert: MixserveModelDown
        expr: >-
          mixserve_model_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has died on {{ $labels.instance }}; the log says why."
      - alert: MixserveErrors
        expr: >-
          sum by (model) (rate(mixserve_requests_total{route!~"/health|/ping", status=~"5.."}[5m])) / sum by (model)
          (rate(mixserve_requests_total{route!~"/health|/ping"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests to {{ $labels.model }} fail or are shed."
      - alert: MixserveSlow
        expr: >-
          histogram_quantile(0.99, sum by (model, le)
          (rate(mixserve_request_seconds_bucket{model!="", route!~"/health|/ping"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the requests to {{ $labels.model }} take more than a second."
      - alert: MixserveQueueing
        expr: >-
          histogram_quantile(0.95, sum by (model, le)
          (rate(mixserve_stage_seconds_bucket{stage="queue"}[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Images wait over half a second for {{ $labels.model }}; add capacity."
      - alert: MixserveMixedVersions
        expr: >-
          count by (model) (count by (model, version) (mixserve_model_info)) > 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Several versions of {{ $labels.model }} are served."
      - alert: MixserveReloadFailed
        expr: >-
          mixserve_last_reload_successful == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} kept its old models and keys; the log says why."
      - alert: MixserveLogLinesDropped
        expr: >-
          increase(mixserve_log_lines_dropped_total[10m]) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops log lines; check what reads the log."
      - alert: MixservePredictionLinesDropped
        expr: >-
          increase(mixserve_prediction_log_lines_dropped_total[10m]) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops prediction log lines; check the disk."
      - alert: MixserveLabelDrift
        expr: >-
          (sum by (model) (((sum by (model, label) (rate(mixserve_predictions_total[1h])) / on
          (model) group_left () sum by (model) (rate(mixserve_predictions_total[1h]))) - (sum by
          (model, label) (rate(mixserve_predictions_total[1h] offset 1d)) / on (model) group_left ()
          sum by (model) (rate(mixserve_predictions_total[1h] offset 1d))) > 0) or ((sum by (model,
          label) (rate(mixserve_predictions_total[1h])) / on (model) group_left () sum by (model)
          (rate(mixserve_predictions_total[1h]))) unless (sum by (model, label)
          (rate(mixserve_predictions_total[1h] offset 1d)) / on (model) group_left () sum by (model)
          (rate(mixserve_predictions_total[1h] offset 1d)))) or (sum by (model, label)
          (rate(mixserve_predictions_total[1h])) / on (model) group_left () sum by (model)
          (rate(mixserve_predictions_total[1h]))) * 0) and on (model) sum by (model)
          (rate(mixserve_predictions_total[1h] offset 1d)) > 0) > 0.3 and on (model) sum by (model)
          (rate(mixserve_predictions_total[1h])) > 0.1 and on (model) sum by (model)
          (rate(mixserve_predictions_total[1h] offset 1d)) > 0.1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Over 30% of the label mix of {{ $labels.model }} has moved since the day before."
      - alert: MixserveConfidenceDrift
        expr: >-
          sum by (model) (rate(mixserve_confidence_sum[1h] offset 1d)) / sum by (model)
          (rate(mixserve_confidence_count[1h] offset 1d)) - sum by (model)
          (rate(mixserve_confidence_sum[1h])) / sum by (model) (rate(mixserve_confidence_count[1h]))
          > 0.1 and on (model) sum by (model) (rate(mixserve_predictions_total[1h])) > 0.1 and on
          (model) sum by (model) (rate(mixserve_predictions_total[1h] offset 1d)) > 0.1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "The mean confidence of {{ $labels.model }} is over 10 points below the day before."
      - alert: MixserveUnfamiliarDrift
        expr: >-
          sum by (model) (rate(mixserve_unfamiliar_total[1h])) / sum by (model)
          (rate(mixserve_predictions_total[1h])) - sum by (model)
          (rate(mixserve_unfamiliar_total[1h] offset 1d)) / sum by (model)
          (rate(mixserve_predictions_total[1h] offset 1d)) > 0.1 and on (model) sum by (model)
          (rate(mixserve_predictions_total[1h])) > 0.1 and on (model) sum by (model)
          (rate(mixserve_predictions_total[1h] offset 1d)) > 0.1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "The unfamiliar share of {{ $labels.model }} is over 10 points above the day before."
