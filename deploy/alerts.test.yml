# promtool test rules deploy/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a server that stays silent is down, and a missed scrape or another job is not
    interval: 1m
    input_series:
      - {series: 'up{job="xpuray", instance="a:8000"}', values: 1 0 1 1 0x3 1}
      - {series: 'up{job="node", instance="b:9100"}', values: 0x9}
    alert_rule_test:
      - {eval_time: 1m, alertname: XpurayDown, exp_alerts: []}
      - {eval_time: 5m, alertname: XpurayDown, exp_alerts: []}
      - eval_time: 7m
        alertname: XpurayDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a:8000", job: xpuray}
            exp_annotations: {summary: "a:8000 does not answer. Read its log."}
      - {eval_time: 7m, alertname: XpurayNotScraped, exp_alerts: []}
      - {eval_time: 8m, alertname: XpurayDown, exp_alerts: []}

  - name: a server that keeps dying as it starts is a loop, and one that serves between missed scrapes is not
    interval: 1m
    input_series:
      - {series: 'up{job="xpuray", instance="a:8000"}', values: 1 1 0 1 1 0 1 1 0}
      - {series: 'xpuray:replica_up{instance="a:8000", model_name="m", engine="0"}', values: 0 0 stale 0 0 stale 0 0 stale}
      - {series: 'up{job="xpuray", instance="b:8000"}', values: 1 1 0 1 1 0 1 1 0}
      - {series: 'xpuray:replica_up{instance="b:8000", model_name="m", engine="0"}', values: 1 1 stale 1 1 stale 1 1 stale}
    alert_rule_test:
      - {eval_time: 4m, alertname: XpurayStartLoop, exp_alerts: []}
      - eval_time: 8m
        alertname: XpurayStartLoop
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a:8000", job: xpuray}
            exp_annotations: {summary: "a:8000 keeps dying before it serves. Read its log, and the kernel's."}

  - name: a job under another name is noticed
    interval: 1m
    input_series:
      - {series: 'up{job="llm", instance="a:8000"}', values: 1x9}
    alert_rule_test:
      - eval_time: 6m
        alertname: XpurayNotScraped
        exp_alerts:
          - exp_labels: {severity: warning, job: xpuray}
            exp_annotations: {summary: "Prometheus has no target in the job xpuray. Add one, or rename the job."}

  - name: a long recovery of the only replica is an outage, and a short one is not
    interval: 1m
    input_series:
      - {series: 'xpuray:replica_up{instance="a:8000", model_name="m", engine="0"}', values: 1 0 1 0x6 1}
      - {series: 'xpuray:replica_state{instance="a:8000", model_name="m", engine="0", state="recovering"}', values: 0 1 0 1x6 0}
    alert_rule_test:
      - {eval_time: 1m, alertname: XpurayNotServing, exp_alerts: []}
      - eval_time: 6m
        alertname: XpurayNotServing
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a:8000", model_name: m}
            exp_annotations: {summary: "No replica of m on a:8000 takes requests. Run xpuray status."}
      - {eval_time: 6m, alertname: XpurayReplicaOut, exp_alerts: []}
      - eval_time: 9m
        alertname: XpurayReplicaOut
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:8000", model_name: m, engine: "0"}
            exp_annotations: {summary: "Replica 0 of m on a:8000 has not come back. Check its hosts."}
      - {eval_time: 10m, alertname: XpurayNotServing, exp_alerts: []}
      - {eval_time: 10m, alertname: XpurayReplicaOut, exp_alerts: []}

  - name: a replica that is out, in whichever state, is no outage while another serves
    interval: 1m
    input_series:
      - {series: 'xpuray:replica_up{instance="a:8000", model_name="m", engine="0"}', values: 1x9}
      - {series: 'xpuray:replica_state{instance="a:8000", model_name="m", engine="0", state="ready"}', values: 1x9}
      - {series: 'xpuray:replica_up{instance="a:8000", model_name="m", engine="1"}', values: 0x9}
      - {series: 'xpuray:replica_state{instance="a:8000", model_name="m", engine="1", state="unreachable"}', values: 1x2 0x6}
      - {series: 'xpuray:replica_state{instance="a:8000", model_name="m", engine="1", state="recovering"}', values: 0x2 1x6}
    alert_rule_test:
      - {eval_time: 6m, alertname: XpurayNotServing, exp_alerts: []}
      - eval_time: 6m
        alertname: XpurayReplicaOut
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:8000", model_name: m, engine: "1"}
            exp_annotations: {summary: "Replica 1 of m on a:8000 has not come back. Check its hosts."}

  - name: a start is no outage, and is slow after half an hour
    interval: 1m
    input_series:
      - {series: 'xpuray:replica_up{instance="a:8000", model_name="m", engine="0"}', values: 0x40}
      - {series: 'xpuray:replica_state{instance="a:8000", model_name="m", engine="0", state="starting"}', values: 1x40}
      - {series: 'xpuray:replica_state{instance="a:8000", model_name="m", engine="0", state="recovering"}', values: 0x40}
    alert_rule_test:
      - {eval_time: 29m, alertname: XpurayNotServing, exp_alerts: []}
      - {eval_time: 29m, alertname: XpuraySlowStart, exp_alerts: []}
      - eval_time: 31m
        alertname: XpuraySlowStart
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:8000", model_name: m, engine: "0"}
            exp_annotations: {summary: "Replica 0 of m on a:8000 is still starting. Read its log."}

  - name: an unloaded model is no outage, and a model that serves does not excuse another
    interval: 1m
    input_series:
      - {series: 'xpuray:replica_up{instance="a:8000", model_name="idle", engine="0"}', values: 0x9}
      - {series: 'xpuray:replica_state{instance="a:8000", model_name="idle", engine="0", state="unloaded"}', values: 1x9}
      - {series: 'xpuray:replica_up{instance="a:8000", model_name="well", engine="0"}', values: 1x9}
      - {series: 'xpuray:replica_state{instance="a:8000", model_name="well", engine="0", state="ready"}', values: 1x9}
      - {series: 'xpuray:replica_up{instance="a:8000", model_name="m", engine="0"}', values: 0x9}
      - {series: 'xpuray:replica_state{instance="a:8000", model_name="m", engine="0", state="recovering"}', values: 1x9}
    alert_rule_test:
      - eval_time: 3m
        alertname: XpurayNotServing
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a:8000", model_name: m}
            exp_annotations: {summary: "No replica of m on a:8000 takes requests. Run xpuray status."}

  - name: a starting replica does not excuse a lost one
    interval: 1m
    input_series:
      - {series: 'xpuray:replica_up{instance="a:8000", model_name="m", engine="0"}', values: 0x9}
      - {series: 'xpuray:replica_state{instance="a:8000", model_name="m", engine="0", state="starting"}', values: 1x9}
      - {series: 'xpuray:replica_up{instance="a:8000", model_name="m", engine="1"}', values: 0x9}
      - {series: 'xpuray:replica_state{instance="a:8000", model_name="m", engine="1", state="unreachable"}', values: 1x9}
    alert_rule_test:
      - eval_time: 3m
        alertname: XpurayNotServing
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a:8000", model_name: m}
            exp_annotations: {summary: "No replica of m on a:8000 takes requests. Run xpuray status."}

  - name: a failure that one scrape saw is still reported after the replica is replaced
    interval: 1m
    input_series:
      - {series: 'xpuray:replica_state{instance="a:8000", model_name="m", engine="0", state="failed"}', values: 0 0 1 0x9}
    alert_rule_test:
      - {eval_time: 1m, alertname: XpurayReplicaFailed, exp_alerts: []}
      - eval_time: 5m
        alertname: XpurayReplicaFailed
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a:8000", model_name: m, engine: "0"}
            exp_annotations: {summary: "Replica 0 of m on a:8000 gave up. Run xpuray status."}
      - {eval_time: 9m, alertname: XpurayReplicaFailed, exp_alerts: []}

  - name: a fault is reported by its kind for a quarter of an hour, and a slow spell is no fault
    interval: 1m
    input_series:
      - {series: 'xpuray:incidents_total{instance="a:8000", model_name="m", engine="0", kind="hang"}', values: 0 0 1x30}
      - {series: 'xpuray:incidents_total{instance="a:8000", model_name="m", engine="0", kind="exit"}', values: 0x30}
      - {series: 'xpuray:incidents_total{instance="a:8000", model_name="m", engine="0", kind="degraded"}', values: 0 0 1x30}
    alert_rule_test:
      - eval_time: 3m
        alertname: XpurayIncident
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:8000", model_name: m, engine: "0", kind: hang}
            exp_annotations: {summary: "Replica 0 of m on a:8000 had a fault: hang."}
      - {eval_time: 3m, alertname: XpurayWrongAnswer, exp_alerts: []}
      - {eval_time: 20m, alertname: XpurayIncident, exp_alerts: []}

  - name: counters that return to zero with the server are no fault
    interval: 1m
    input_series:
      - {series: 'xpuray:incidents_total{instance="a:8000", model_name="m", engine="0", kind="exit"}', values: 4x4 0x9}
      - {series: 'xpuray:restarts_total{instance="a:8000", model_name="m", engine="0"}', values: 4x4 0x9}
    alert_rule_test:
      - {eval_time: 8m, alertname: XpurayIncident, exp_alerts: []}
      - {eval_time: 8m, alertname: XpurayRestartLoop, exp_alerts: []}

  - name: the third restart in an hour is a loop
    interval: 1m
    input_series:
      - {series: 'xpuray:restarts_total{instance="a:8000", model_name="m", engine="0"}', values: 0x9 1x9 2x9 3x70}
    alert_rule_test:
      - {eval_time: 29m, alertname: XpurayRestartLoop, exp_alerts: []}
      - eval_time: 31m
        alertname: XpurayRestartLoop
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a:8000", model_name: m, engine: "0"}
            exp_annotations: {summary: "Replica 0 of m on a:8000 keeps restarting. Compare its incidents."}
      - {eval_time: 80m, alertname: XpurayRestartLoop, exp_alerts: []}

  - name: a wrong answer raises one alert
    interval: 1m
    input_series:
      - {series: 'xpuray:incidents_total{instance="a:8000", model_name="m", engine="0", kind="wrong_answer"}', values: 0 0 1x9}
    alert_rule_test:
      - eval_time: 3m
        alertname: XpurayWrongAnswer
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a:8000", model_name: m, engine: "0", kind: wrong_answer}
            exp_annotations: {summary: "Replica 0 of m on a:8000 failed its canary. Run xpuray selftest."}
      - {eval_time: 3m, alertname: XpurayIncident, exp_alerts: []}

  - name: one sequence with logits that are not finite is enough
    interval: 1m
    input_series:
      - {series: 'vllm:corrupted_requests_total{instance="a:8000", model_name="m", engine="0"}', values: 0 0 1x9}
    alert_rule_test:
      - {eval_time: 1m, alertname: XpurayLogitsNotFinite, exp_alerts: []}
      - eval_time: 3m
        alertname: XpurayLogitsNotFinite
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:8000", model_name: m, engine: "0"}
            exp_annotations: {summary: "Replica 0 of m on a:8000 computed NaN or infinity. Check --dtype."}

  - name: errors are a share of all replicas' sequences
    interval: 1m
    input_series:
      - {series: 'vllm:request_success_total{instance="a:8000", model_name="m", engine="0", finished_reason="error"}', values: 0+10x20}
      - {series: 'vllm:request_success_total{instance="a:8000", model_name="m", engine="0", finished_reason="stop"}', values: 0+30x20}
      - {series: 'vllm:request_success_total{instance="a:8000", model_name="m", engine="1", finished_reason="stop"}', values: 0+60x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: XpurayRequestErrors, exp_alerts: []}
      - eval_time: 15m
        alertname: XpurayRequestErrors
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a:8000", model_name: m}
            exp_annotations: {summary: "10% of the sequences of m on a:8000 end in an error."}

  - name: a few errors and many clients that leave are no alarm
    interval: 1m
    input_series:
      - {series: 'vllm:request_success_total{instance="a:8000", model_name="m", engine="0", finished_reason="error"}', values: 0+1x20}
      - {series: 'vllm:request_success_total{instance="a:8000", model_name="m", engine="0", finished_reason="abort"}', values: 0+50x20}
      - {series: 'vllm:request_success_total{instance="a:8000", model_name="m", engine="0", finished_reason="stop"}', values: 0+49x20}
    alert_rule_test:
      - {eval_time: 15m, alertname: XpurayRequestErrors, exp_alerts: []}

  - name: an idle server raises nothing
    interval: 1m
    input_series:
      - {series: 'vllm:request_success_total{instance="a:8000", model_name="m", engine="0", finished_reason="error"}', values: 3x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="a:8000", model_name="m", engine="0", le="30.0"}', values: 0x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="a:8000", model_name="m", engine="0", le="60.0"}', values: 5x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="a:8000", model_name="m", engine="0", le="+Inf"}', values: 5x20}
    alert_rule_test:
      - {eval_time: 15m, alertname: XpurayRequestErrors, exp_alerts: []}
      - {eval_time: 15m, alertname: XpuraySlowFirstToken, exp_alerts: []}

  - name: slow steps and fallbacks are reported once they last
    interval: 1m
    input_series:
      - {series: 'xpuray:replica_state{instance="a:8000", model_name="m", engine="0", state="degraded"}', values: 1x20}
      - {series: 'xpuray:fallbacks{instance="a:8000", model_name="m", engine="0"}', values: 2x20}
      - {series: 'xpuray:fallbacks{instance="a:8000", model_name="m", engine="1"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: XpurayDegraded, exp_alerts: []}
      - eval_time: 6m
        alertname: XpurayDegraded
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:8000", model_name: m, engine: "0"}
            exp_annotations: {summary: "Replica 0 of m on a:8000 steps slowly. Check heat and other load."}
      - {eval_time: 9m, alertname: XpurayFallback, exp_alerts: []}
      - eval_time: 11m
        alertname: XpurayFallback
        exp_alerts:
          - exp_labels: {severity: info, instance: "a:8000", model_name: m, engine: "0"}
            exp_annotations: {summary: "Replica 0 of m on a:8000 runs on a fallback. /status names it."}

  - name: a queue is a backlog if it never empties and its replica serves
    interval: 1m
    input_series:
      - {series: 'vllm:num_requests_waiting{instance="a:8000", model_name="m", engine="0"}', values: 3x20}
      - {series: 'xpuray:replica_up{instance="a:8000", model_name="m", engine="0"}', values: 1x20}
      - {series: 'vllm:num_requests_waiting{instance="a:8000", model_name="m", engine="1"}', values: 3x9 0 3x9}
      - {series: 'xpuray:replica_up{instance="a:8000", model_name="m", engine="1"}', values: 1x20}
      - {series: 'vllm:num_requests_waiting{instance="a:8000", model_name="m", engine="2"}', values: 3x20}
      - {series: 'xpuray:replica_up{instance="a:8000", model_name="m", engine="2"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 14m, alertname: XpurayBacklog, exp_alerts: []}
      - eval_time: 16m
        alertname: XpurayBacklog
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:8000", model_name: m, engine: "0"}
            exp_annotations: {summary: "The queue of replica 0 of m on a:8000 does not empty."}

  - name: steady preemption is reported, and one burst is not
    interval: 1m
    input_series:
      - {series: 'vllm:num_preemptions_total{instance="a:8000", model_name="m", engine="0"}', values: 0+2x30}
      - {series: 'vllm:num_preemptions_total{instance="a:8000", model_name="m", engine="1"}', values: 0x15 50x15}
    alert_rule_test:
      - {eval_time: 14m, alertname: XpurayPreempting, exp_alerts: []}
      - eval_time: 19m
        alertname: XpurayPreempting
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:8000", model_name: m, engine: "0"}
            exp_annotations: {summary: "Replica 0 of m on a:8000 is short of cache, and repeats work."}

  - name: first tokens are slow when a tenth of them are
    interval: 1m
    input_series:
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="a:8000", model_name="m", engine="0", le="30.0"}', values: 0+90x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="a:8000", model_name="m", engine="0", le="60.0"}', values: 0+100x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="a:8000", model_name="m", engine="0", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: XpuraySlowFirstToken
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:8000", model_name: m}
            exp_annotations: {summary: "One sequence in twenty of m on a:8000 waits over 30 s for its first token."}

  - name: first tokens are not slow when a hundredth of them are
    interval: 1m
    input_series:
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="a:8000", model_name="m", engine="0", le="30.0"}', values: 0+99x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="a:8000", model_name="m", engine="0", le="60.0"}', values: 0+100x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="a:8000", model_name="m", engine="0", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {eval_time: 15m, alertname: XpuraySlowFirstToken, exp_alerts: []}
