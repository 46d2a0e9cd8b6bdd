apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: npu-serving
spec:
  scaleTargetRef: {name: npu-serving}
  # With one, a rolling update would leave none.
  minReplicaCount: 2
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A pod takes minutes to come back.
        scaleDown: {stabilizationWindowSeconds: 600}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: >-
          sum(avg_over_time(npu_serving_requests_in_flight{namespace="default",
          app_kubernetes_io_name="npu-serving"}[1m]))
        # Requests a pod, waiting or running.
        threshold: "32"
        # A query that matches nothing is an error, and not an idle service.
        ignoreNullValues: "false"
