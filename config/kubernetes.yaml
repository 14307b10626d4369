# Foregone as a native sidecar (Kubernetes 1.29 or later). Set both images and the upstream, then:
#
#   kubectl create secret generic foregone --from-literal=secret="$(openssl rand -hex 32)"
#   kubectl apply -f config/kubernetes.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: foregone-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 5Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent
spec:
  # SQLite belongs to one machine. For more replicas, set FOREGONE_STORE and make `state` an emptyDir.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: agent
  template:
    metadata:
      labels:
        app: agent
    spec:
      # The sidecar stops last, and gets only what the agent leaves of this.
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      # A Service named foregone would otherwise set FOREGONE_PORT.
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: foregone
          image: registry.example.com/foregone:0.1.0
          restartPolicy: Always
          env:
            - name: FOREGONE_UPSTREAM
              value: https://api.openai.com/v1
            - name: FOREGONE_HOST
              value: 127.0.0.1
            # 0.0.0.0 lets Prometheus scrape it, with the token.
            - name: FOREGONE_ADMIN_HOST
              value: 127.0.0.1
            - name: FOREGONE_SECRET_FILE
              value: /secrets/secret
          # The kubelet's own HTTP probes cannot reach loopback. The agent starts once startupProbe has passed.
          startupProbe:
            exec: &ready
              command: [python, -m, proxy.ready]
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            exec: *ready
            periodSeconds: 10
            timeoutSeconds: 5
          # Only here: an agent that can read these can forge records.
          volumeMounts:
            - name: state
              mountPath: /state
            - name: secret
              mountPath: /secrets
              readOnly: true
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
            limits:
              memory: 1Gi
      containers:
        - name: agent
          image: registry.example.com/your-agent:1.0
          env:
            - name: OPENAI_BASE_URL
              value: http://127.0.0.1:8787/v1
      volumes:
        - name: state
          persistentVolumeClaim:
            claimName: foregone-state
        - name: secret
          secret:
            secretName: foregone
            defaultMode: 288 # 0440
