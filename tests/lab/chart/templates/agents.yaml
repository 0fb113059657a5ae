apiVersion: v1
kind: ConfigMap
metadata: {name: app}
data:
  app.py: {{ .Files.Get "app.py" | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: front}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: front}}
  template:
    metadata: {labels: {app.kubernetes.io/name: front}}
    spec:
      volumes: [{name: app, configMap: {name: app}}]
      containers:
        - {{- include "agent" . | nindent 10 }}
          env:
            - {name: REDIS_HOST, value: {{ .Values.redisHost }}}
            - {name: SIDECAR_URL, value: "http://localhost:9090/"}
        - name: sidecar
          image: {{ .Values.agentImage }}
          command: [timeout, 1d, python3, -m, http.server, --bind=127.0.0.1, --directory=/tmp, "9090"]
          lifecycle: {preStop: {sleep: {seconds: 7}}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: worker}
spec:
  replicas: 2
  serviceName: worker
  selector: {matchLabels: {app.kubernetes.io/name: worker}}
  template:
    metadata: {labels: {app.kubernetes.io/name: worker}}
    spec:
      volumes: [{name: app, configMap: {name: app}}]
      containers:
        - {{- include "agent" . | nindent 10 }}
          env: [{name: REDIS_HOST, value: {{ .Values.redisHost }}}]
{{- range list "front" "worker" }}
---
apiVersion: v1
kind: Service
metadata: {name: {{ . }}}
spec:
  selector: {app.kubernetes.io/name: {{ . }}}
  ports: [{port: 8080, targetPort: http}]
{{- end }}
