{{- define "agent" -}}
name: agent
image: {{ .Values.agentImage }}
command: [python3, /app/app.py]
ports: [{name: http, containerPort: 8080}]
volumeMounts: [{name: app, mountPath: /app}]
readinessProbe: {httpGet: {path: /.well-known/agent-card.json, port: http}, periodSeconds: 1, timeoutSeconds: 5}
lifecycle: {preStop: {sleep: {seconds: 5}}}
{{- end }}

{{- define "count" -}}
backoffLimit: 0
template:
  spec:
    restartPolicy: Never
    containers:
      - name: count
        image: {{ .Values.redisImage }}
        command: [redis-cli, -h, {{ .Values.redisHost }}, incr, {{ .key }}]
{{- end }}
