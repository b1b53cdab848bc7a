apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: mixserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: mixserve}
  minReplicas: 1
  maxReplicas: 4
  # A saturated GPU need not raise CPU use. This needs an adapter; see docs/deployment.md.
  metrics:
    - type: Pods
      pods:
        metric: {name: mixserve_queue_depth}
        target: {type: AverageValue, averageValue: "32"}
