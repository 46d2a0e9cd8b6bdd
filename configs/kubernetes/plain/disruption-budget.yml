apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: npu-serving
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: npu-serving}
  maxUnavailable: 1
  # A pod whose card has failed must not hold up the repair of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
