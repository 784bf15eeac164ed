{{/* With "follower", it is a later node of a decoder, which serves nothing itself. */}}
{{- define "tilewire.pod" -}}
{{- $values := .root.Values }}
{{- $own := index $values .tier }}
{{- $isGateway := eq .tier "gateway" }}
{{- $unlisting := ternary 10 0 $isGateway }}
{{- $secrets := dict "tier-tls" $values.secrets.tierTls }}
{{- if $isGateway }}
  {{- $secrets = merge $secrets (dict "tls" $values.secrets.tls "api-keys" $values.secrets.apiKeys) }}
{{- end -}}
metadata:
  labels:
    {{- include "tilewire.labels" . | nindent 4 }}
    tilewire/serves: {{ not .follower | quote }}
  annotations: {{ toJson $own.podAnnotations }}
spec:
  {{- include "tilewire.podBasics" .root | nindent 2 }}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ add $unlisting $values.timeouts.drain 15 }}
  {{- include "tilewire.placement" $own | nindent 2 }}
  {{- if $isGateway }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "tilewire.labels" . | nindent 10 }}
  {{- end }}
  containers:
    - name: {{ .tier }}
      image: {{ include "tilewire.image" .root }}-{{ $own.device | default "gateway" }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      {{- if $own.infiniband }}
      {{- /* Kubernetes gives capabilities to root alone, so root hands this one on and is gone. */}}
      command: [setpriv, --reuid=10001, --keep-groups, --inh-caps=+ipc_lock, --ambient-caps=+ipc_lock, tilewire]
      securityContext:
        runAsUser: 0
        runAsNonRoot: false
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL], add: [IPC_LOCK, SETUID]}
      {{- else }}
      command: [tilewire]
      {{- include "tilewire.restricted" . | nindent 6 }}
      {{- end }}
      args: {{- include "tilewire.args" . | trim | nindent 8 }}
      env: {{- include "tilewire.env" . | trim | nindent 8 }}
      {{- $resources := deepCopy ($own.resources | default dict) }}
      {{- if eq (toString $own.device) "cuda" }}
        {{- $gpus := dict $own.gpuResource (include "tilewire.ranksInPod" . | int) }}
        {{- $_ := set $resources "limits" (merge $gpus ($resources.limits | default dict)) }}
      {{- end }}
      resources: {{ toJson $resources }}
      terminationMessagePolicy: FallbackToLogsOnError
      {{- if not .follower }}
      {{- include "tilewire.portsAndProbes" . | nindent 6 }}
      {{- end }}
      {{- with $unlisting }}
      lifecycle:
        preStop:  # new connections still arrive until every node has heard of the deletion
          sleep: {seconds: {{ . }}}
      {{- end }}
      volumeMounts:
        - {name: models, mountPath: /models}
        - {name: tmp, mountPath: /tmp}
        {{- if $own.sharedMemory }}
        - {name: shm, mountPath: /dev/shm}
        {{- end }}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
        {{- end }}
        {{- end }}
  volumes:
    - name: models
      {{- if or $values.modelCache.claim $values.modelCache.size }}
      persistentVolumeClaim:
        claimName: {{ $values.modelCache.claim | default (print .root.Release.Name "-models") | quote }}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - {name: tmp, emptyDir: {}}
    {{- with $own.sharedMemory }}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ . }}}}
    {{- end }}
    {{- range $name, $secret := $secrets }}
    {{- if $secret }}
    - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}, defaultMode: 288}}  # 0440
    {{- end }}
    {{- end }}
{{- end }}

{{/* Over HTTP, since a kubelet's gRPC probe cannot present a certificate. */}}
{{- define "tilewire.portsAndProbes" -}}
{{- $timeouts := .root.Values.timeouts }}
{{- $isGateway := eq .tier "gateway" -}}
ports:
  {{- if $isGateway }}
  - {name: http, containerPort: 8000}
  {{- end }}
  - {name: grpc, containerPort: 50051}
  - {name: metrics, containerPort: 9090}
startupProbe:
  # A new gateway gets no traffic before it can answer about images too.
  httpGet: {path: {{ ternary "/health/images" "/health" $isGateway }}, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: {{ div $timeouts.start 2 }}
readinessProbe:
  # A gateway stays listed for the minute in which it holds requests for a decoder to return.
  httpGet: {path: /health, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: {{ ternary 12 2 $isGateway }}
livenessProbe:
  # Later than --step-timeout, at which a worker ends itself and names the cause.
  httpGet: {path: {{ ternary "/live" "/health" $isGateway }}, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: {{ ternary 6 (div $timeouts.step 10 | add 3) $isGateway }}
{{- end }}

{{- define "tilewire.podBasics" -}}
enableServiceLinks: false  # or a Service named tilewire would set TILEWIRE_PORT
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "tilewire.restricted" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "tilewire.placement" -}}
nodeSelector: {{ toJson .nodeSelector }}
tolerations: {{ toJson .tolerations }}
affinity: {{ toJson .affinity }}
{{- end }}
