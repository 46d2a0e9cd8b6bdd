apiVersion: v1
kind: Service
metadata:
  name: npu-serving
spec:
  selector: {app.kubernetes.io/name: npu-serving}
  ports:
    # HTTP, gRPC and brpc share it.
    - {name: serving, port: 9292, targetPort: serving}
