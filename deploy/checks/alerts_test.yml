# For `promtool test rules`. Each alert has a series that fires it, and a near miss that doesn't.
rule_files: [../prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: one replica goes unready, then the other vanishes
    interval: 1m
    input_series:
      - { series: 'conceptserve_ready{job="conceptserve",instance="a"}', values: 1x4 0x25 }
      - { series: 'conceptserve_ready{job="conceptserve",instance="b"}', values: 1x15 stale }
      - { series: 'up{job="conceptserve",instance="a"}', values: 1x30 }
      - { series: 'up{job="conceptserve",instance="b"}', values: 1x15 0x14 }
      - { series: 'up{job="other",instance="c"}', values: 0x30 }
    alert_rule_test:
      - { alertname: ConceptserveUnavailable, eval_time: 17m }
      - alertname: ConceptserveUnavailable
        eval_time: 18m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No replica is ready. }
      - { alertname: ConceptserveReplicaDown, eval_time: 14m }
      - alertname: ConceptserveReplicaDown
        eval_time: 26m
        exp_alerts:
          - exp_labels: { severity: warning, job: conceptserve, instance: a }
            exp_annotations: { summary: a is unreachable or unready. }
          - exp_labels: { severity: warning, job: conceptserve, instance: b }
            exp_annotations: { summary: b is unreachable or unready. }

  - name: a stall is still reported after the restart
    interval: 1m
    input_series:
      - { series: 'conceptserve_alive{instance="a"}', values: 1 1 0 1x20 }
      - { series: 'conceptserve_alive{instance="b"}', values: 1x20 }
    alert_rule_test:
      - alertname: ConceptserveStalled
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: a failed its liveness check. }
      - { alertname: ConceptserveStalled, eval_time: 15m }

  - name: a single loss fires, and an old one doesn't
    interval: 1m
    input_series:
      - { series: 'conceptserve_sum_failures_total{model="m"}', values: 0x4 1x5 }
      - { series: 'conceptserve_sum_failures_total{model="old"}', values: 3x10 }
      - series: conceptserve_decision_log_records_total{instance="a",outcome="lost"}
        values: 0x4 1x5
      - series: conceptserve_decision_log_records_total{instance="b",outcome="written"}
        values: 0+9x10
      - { series: 'conceptserve_lost_log_lines_total{instance="a"}', values: 0x4 1x5 }
      - { series: 'conceptserve_lost_log_lines_total{instance="b"}', values: 3x10 }
    alert_rule_test:
      - alertname: ConceptserveSumFailures
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, model: m }
            exp_annotations: { summary: "Explanations from m didn't add up, and were withheld." }
      - alertname: ConceptserveDecisionsLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, outcome: lost }
            exp_annotations: { summary: a gave answers that its decision log lacks. }
      - alertname: ConceptserveLogLinesLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: a dropped log lines. }

  - name: the server's errors fire, and its clients' don't
    interval: 1m
    input_series:
      - { series: 'conceptserve_requests_total{model="m",code="OK"}', values: 0+980x10 }
      - { series: 'conceptserve_requests_total{model="m",code="INTERNAL"}', values: 0+20x10 }
      - { series: 'conceptserve_requests_total{model="n",code="INTERNAL"}', values: 0+5x10 }
      - series: conceptserve_requests_total{model="n",code="INVALID_ARGUMENT"}
        values: 0+995x10
      - series: conceptserve_failed_batch_inputs_total{model="m",code="INTERNAL"}
        values: 0+1x10
      - series: conceptserve_failed_batch_inputs_total{model="n",code="INVALID_ARGUMENT"}
        values: 0+50x10
    alert_rule_test:
      - { alertname: ConceptserveErrors, eval_time: 4m }
      - alertname: ConceptserveErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, model: m }
            exp_annotations: { summary: 2% of calls to m fail. }
      - alertname: ConceptserveBatchErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, model: m }
            exp_annotations: { summary: m fails on valid inputs within batches. }

  - name: lasting overload
    interval: 1m
    input_series:
      - { series: 'conceptserve_requests_total{model="m"}', values: 0+1000x15 }
      - { series: 'conceptserve_refusals_total{model="m",reason="wait"}', values: 0+10x15 }
      - { series: 'conceptserve_refusals_total{model="m",reason="bytes"}', values: 0+10x15 }
      - { series: 'conceptserve_requests_total{model="n"}', values: 0+1000x15 }
      - { series: 'conceptserve_refusals_total{model="n",reason="wait"}', values: 0+5x15 }
      - series: conceptserve_stage_duration_seconds_bucket{model="m",stage="queue",le="1.0"}
        values: 0+90x15
      - series: conceptserve_stage_duration_seconds_bucket{model="m",stage="queue",le="2.5"}
        values: 0+100x15
      - series: conceptserve_stage_duration_seconds_bucket{model="m",stage="queue",le="+Inf"}
        values: 0+100x15
      - series: conceptserve_stage_duration_seconds_bucket{model="n",stage="compute",le="2.5"}
        values: 0+100x15
      - series: conceptserve_stage_duration_seconds_bucket{model="n",stage="compute",le="+Inf"}
        values: 0+100x15
    alert_rule_test:
      - { alertname: ConceptserveOverloaded, eval_time: 9m }
      - alertname: ConceptserveOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, model: m }
            exp_annotations: { summary: 2% of calls to m are refused. }
      - alertname: ConceptserveSlowQueue
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, model: m }
            exp_annotations: { summary: Over 5% of inputs to m wait more than a second. }

  - name: a release that sticks, beside one that is only slow
    interval: 1m
    input_series:
      - series: conceptserve_rejected_versions{instance="a",model="m",version="2",reason="checksum"}
        values: 1x15
      - series: conceptserve_rejected_versions{instance="a",model="n",version="2",reason="checksum"}
        values: _x9 1x3 stale
      - { series: 'conceptserve_default_version{instance="a",model="m"}', values: 1x15 }
      - { series: 'conceptserve_default_version{instance="b",model="m"}', values: 2x15 }
      - { series: 'conceptserve_default_version{instance="a",model="n"}', values: 1x12 2x2 }
      - { series: 'conceptserve_default_version{instance="b",model="n"}', values: 1x8 2x6 }
    alert_rule_test:
      - alertname: ConceptserveVersionRejected
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, model: m, version: "2", reason: checksum }
            exp_annotations: { summary: "m version 2 is refused: checksum." }
      - alertname: ConceptserveVersionsDiffer
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, model: m }
            exp_annotations: { summary: Replicas answer for m with different versions. }

  - name: lasting drift, beside ordinary traffic and a burst
    interval: 1m
    input_series:
      - { series: 'conceptserve_drift{model="m"}', values: 1.4x35 }
      - { series: 'conceptserve_drift{model="ordinary"}', values: 0.5x35 }
      - { series: 'conceptserve_drift{model="burst"}', values: 0.3x20 3x14 }
    alert_rule_test:
      - alertname: ConceptserveDrift
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning, model: m }
            exp_annotations: { summary: Inputs to m are unlike its training data. }
