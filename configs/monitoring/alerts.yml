# The thresholds are starting points. Set those for latency and queues from your own traffic.
groups:
  - name: npu-serving
    rules:
      - alert: NpuServingDown
        expr: up{job="npu-serving"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: NpuServingModelNotReady
        expr: npu_serving_ready == 0
        for: 15m # A first start compiles the model.
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} takes no requests; see /status"

      - alert: NpuServingFallback
        expr: npu_serving_fallback == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} has left its device; /status says why"

      - alert: NpuServingErrors
        # The server's own failures, and not a caller's mistakes.
        expr: |
          sum by (instance) (rate(npu_serving_failures_total{cause=~"engine|crash|device|internal|unavailable|deadline"}[5m]))
            / sum by (instance) (rate(pd_query_request_success_total[5m]) + rate(pd_query_request_failure_total[5m]))
            > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} fails over 1% of its requests"

      - alert: NpuServingOverloaded
        expr: rate(npu_serving_failures_total{cause="overloaded"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps refusing requests; add cards or replicas"

      - alert: NpuServingSlow
        # A language model's time follows the length of its answers, so it has the next alert.
        expr: |
          histogram_quantile(0.99, rate(npu_serving_request_seconds_bucket[5m])) > 1
            unless npu_serving_streams
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} takes over 1 s at the 99th percentile"

      - alert: NpuServingSlowFirstToken
        expr: histogram_quantile(0.99, rate(npu_serving_time_to_first_token_seconds_bucket[5m])) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} takes over 5 s to a first token"

      - alert: NpuServingStuck
        expr: |
          npu_serving_requests_in_flight > 0
            and increase(npu_serving_request_seconds_count[10m]) == 0
            unless increase(npu_serving_generated_tokens_total[10m]) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} holds requests, and answers none"

      - alert: NpuServingMisfits
        expr: rate(npu_serving_misfits_total[5m]) > 0
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} gets shapes that fit no gear; see /status"

      - alert: NpuServingAuditFault
        expr: npu_serving_audit_turned_off == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} gave wrong answers, so {{ $labels.step }} is turned off; see /status"

      - alert: NpuServingDeviceDown
        expr: npu_serving_device_up == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is out of service"

      - alert: NpuServingDeviceFaults
        expr: increase(npu_serving_device_errors_total[15m]) > 5
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} keeps failing; the log has each error"

      - alert: NpuServingCardUnhealthy
        expr: npu_serving_device_health{health!="OK"} == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "the driver calls {{ $labels.device }} on {{ $labels.instance }} {{ $labels.health }}"

      - alert: NpuServingCardMemory
        expr: npu_serving_device_memory_used_bytes / npu_serving_device_memory_total_bytes > 0.95
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} has under 5% of its memory free"

      - alert: NpuServingOpRestarts
        expr: increase(npu_serving_op_restarts_total[15m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "the workers of op {{ $labels.op }} on {{ $labels.instance }} keep ending"
