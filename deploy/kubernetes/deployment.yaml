apiVersion: apps/v1
kind: Deployment
metadata:
  name: mixserve
spec:
  # A rolling update stalls when the new pod has to wait for the old one's GPU.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: mixserve}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mixserve}
    spec:
      # A Service named mixserve would otherwise set MIXSERVE_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mixserve
          image: mixserve:0.1.0 # replace with the name that you pushed
          env:
            - {name: MIXSERVE_MODEL, value: mixer-imagenet}
            - {name: MIXSERVE_DEVICE, value: cuda}
            - {name: MIXSERVE_LOG_FORMAT, value: json}
            # Without a CPU limit there is no quota to size the threads from.
            - name: MIXSERVE_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            - name: MIXSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: mixserve, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {memory: 6Gi, nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # Traffic keeps arriving until every node has dropped this pod's endpoint.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
