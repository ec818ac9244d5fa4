# Prometheus alert rules. docs/monitoring.md explains them, and `promtool test rules alerts.test.yml` tries them.
groups:
  - name: xpuray-availability
    rules:
      - alert: XpurayDown
        expr: up{job="xpuray"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Read its log."

      - alert: XpurayNotScraped
        expr: absent(up{job="xpuray"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus has no target in the job xpuray. Add one, or rename the job."

      # Each turn of such a loop is too short for XpurayDown and XpuraySlowStart, and resets the counters.
      - alert: XpurayStartLoop
        expr: changes(up{job="xpuray"}[1h]) >= 4 unless on (instance) max_over_time(xpuray:replica_up[15m]) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} keeps dying before it serves. Read its log, and the kernel's."

      # Loading a large model takes minutes, so a server whose replicas are all starting has an alert of its own.
      - alert: XpurayNotServing
        expr: >
          max without (engine) (xpuray:replica_up) == 0
          and max without (engine, state) (xpuray:replica_state{state!~"starting|draining|unloaded"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.model_name }} on {{ $labels.instance }} takes requests. Run xpuray status."

      # Serve replaces a failed replica within about 30 s, which `for` would miss.
      - alert: XpurayReplicaFailed
        expr: max without (state) (max_over_time(xpuray:replica_state{state="failed"}[5m])) == 1
        labels: {severity: critical}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.model_name }} on {{ $labels.instance }} gave up. Run xpuray status."

      - alert: XpurayReplicaOut
        expr: max without (state) (xpuray:replica_state{state=~"recovering|unreachable|stopped"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.model_name }} on {{ $labels.instance }} has not come back. Check its hosts."

      - alert: XpuraySlowStart
        expr: max without (state) (xpuray:replica_state{state="starting"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.model_name }} on {{ $labels.instance }} is still starting. Read its log."

  - name: xpuray-faults
    rules:
      - alert: XpurayIncident
        expr: increase(xpuray:incidents_total{kind!~"degraded|wrong_answer"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.model_name }} on {{ $labels.instance }} had a fault: {{ $labels.kind }}."

      - alert: XpurayRestartLoop
        expr: increase(xpuray:restarts_total[1h]) >= 3
        labels: {severity: critical}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.model_name }} on {{ $labels.instance }} keeps restarting. Compare its incidents."

      - alert: XpurayWrongAnswer
        expr: increase(xpuray:incidents_total{kind="wrong_answer"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.model_name }} on {{ $labels.instance }} failed its canary. Run xpuray selftest."

      - alert: XpurayLogitsNotFinite
        expr: increase(vllm:corrupted_requests_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.model_name }} on {{ $labels.instance }} computed NaN or infinity. Check --dtype."

      - alert: XpurayRequestErrors
        expr: >
          sum without (engine, finished_reason) (rate(vllm:request_success_total{finished_reason="error"}[5m]))
          / sum without (engine, finished_reason) (rate(vllm:request_success_total[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the sequences of {{ $labels.model_name }} on {{ $labels.instance }} end in an error."

  - name: xpuray-speed
    rules:
      - alert: XpurayDegraded
        expr: max without (state) (xpuray:replica_state{state="degraded"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.model_name }} on {{ $labels.instance }} steps slowly. Check heat and other load."

      - alert: XpurayFallback
        expr: xpuray:fallbacks > 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.model_name }} on {{ $labels.instance }} runs on a fallback. /status names it."

      - alert: XpurayBacklog
        expr: vllm:num_requests_waiting > 0 and xpuray:replica_up == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The queue of replica {{ $labels.engine }} of {{ $labels.model_name }} on {{ $labels.instance }} does not empty."

      - alert: XpurayPreempting
        expr: rate(vllm:num_preemptions_total[5m]) * 60 > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.model_name }} on {{ $labels.instance }} is short of cache, and repeats work."

      - alert: XpuraySlowFirstToken
        expr: histogram_quantile(0.95, sum without (engine) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One sequence in twenty of {{ $labels.model_name }} on {{ $labels.instance }} waits over 30 s for its first token."
