apiVersion: v1
kind: Service
metadata:
  name: mixserve
spec:
  selector: {app.kubernetes.io/name: mixserve}
  ports:
    - {name: http, port: 80, targetPort: http}
