# The model in the folder `model` of the claim `models`, served as `example`, one card a pod.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: example
  annotations:
    serving.kserve.io/deploymentMode: Standard
    serving.kserve.io/autoscalerClass: keda
spec:
  predictor:
    model:
      runtime: npu-serving
      modelFormat: {name: paddle}
      protocolVersion: v2
      storageUri: pvc://models/model
      # These follow the runtime's, and a repeated flag's last value wins.
      args: [--batch_infer_size=16]
      resources:
        requests: {cpu: "4", memory: 16Gi}
        limits: {huawei.com/Ascend910: 1, memory: 16Gi}

    # With one, a rolling update would leave none.
    minReplicas: 2
    maxReplicas: 8
    autoScaling:
      metrics:
        - type: External
          external:
            metric:
              backend: prometheus
              serverAddress: http://prometheus.monitoring.svc:9090
              query: >-
                sum(avg_over_time(npu_serving_requests_in_flight{namespace="default",
                serving_kserve_io_inferenceservice="example"}[1m]))
            # Requests a pod, waiting or running.
            target: {type: Value, value: "16"}
    deploymentStrategy:
      type: RollingUpdate
      # A surge would wait for ever where no card is free.
      rollingUpdate: {maxSurge: 0, maxUnavailable: 1}

    # A runtime cannot hold the rest, so each service repeats it.
    automountServiceAccountToken: false
    enableServiceLinks: false
    # As `docker run --init`: the pod's first process reaps what a killed worker leaves.
    shareProcessNamespace: true
    # More than --drain_delay and --exit_timeout_secs together.
    terminationGracePeriodSeconds: 60
    securityContext:
      # The group that owns /dev/davinci* on the nodes.
      supplementalGroups: [1000]
