# prometheus-adapter's rule for the metric that kubernetes/base/autoscaler.yaml scales on.
rules:
  - seriesQuery: conceptserve_stage_duration_seconds_count{stage="queue",namespace!="",pod!=""}
    resources:
      overrides:
        namespace: { resource: namespace }
        pod: { resource: pod }
    name:
      matches: ^.*$
      as: conceptserve_queue_seconds
    # The mean wait for a pod's slowest model, since a busy fast one would hide it in an overall
    # mean. The clamp makes an idle pod report 0 and not NaN.
    metricsQuery: |
      max by (<<.GroupBy>>) (
        rate(conceptserve_stage_duration_seconds_sum{stage="queue",<<.LabelMatchers>>}[1m])
        /
        clamp_min(
          rate(conceptserve_stage_duration_seconds_count{stage="queue",<<.LabelMatchers>>}[1m]),
          1e-9
        )
      )
