# Needs your image, and a Secret named whicharm with the URLs, keys and other settings.
# See docs/operations/deploying.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: whicharm
spec:
  replicas: 2
  # An old pod goes only once every proxy has had time to hear of the new one.
  minReadySeconds: 10
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: whicharm}
  template:
    metadata:
      labels: {app: whicharm}
    spec:
      # The Service would otherwise set WHICHARM_PORT to tcp://ADDRESS:PORT.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: whicharm}
      containers:
        - name: whicharm
          image: registry.example.com/whicharm:0.3.0
          envFrom:
            - secretRef: {name: whicharm}
          env:
            - {name: WHICHARM_WORKERS, value: "2"}
            # Named, so that a pod without them cannot start and keep its data in an emptyDir.
            - name: WHICHARM_REDIS_URL
              valueFrom:
                secretKeyRef: {name: whicharm, key: WHICHARM_REDIS_URL}
            - name: WHICHARM_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: whicharm, key: WHICHARM_DATABASE_URL}
          ports:
            - {name: http, containerPort: 8000}
          # No probe asks /readyz. It fails on all pods at once when Redis cannot count, which would
          # empty the Service just when /choose should fall back.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300 # room for a migration or a rebuild
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests go on arriving until every proxy has heard that the pod is leaving.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: whicharm
spec:
  selector: {app: whicharm}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: whicharm
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: whicharm}
