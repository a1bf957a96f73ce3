# firecell on Kubernetes, by way of KubeRay. docs/operations/deploy.md says what it needs, and that it has not been run.
apiVersion: v1
kind: ConfigMap
metadata:
  name: firecell
data:
  firecell.toml: |
    [cluster]
    database = "postgresql://firecell@db.internal/firecell?sslmode=require"
    password_env = "FIRECELL_DATABASE_PASSWORD"
    lease = 60
    # Unless sandboxes get cgroups, a pod that runs out of memory is killed with all of them.
    overcommit = 1

    [cluster.s3]
    bucket = "firecell"
    endpoint = "https://s3.internal"
    access_key_env = "FIRECELL_S3_KEY"
    secret_key_env = "FIRECELL_S3_SECRET"

    [limits.max]
    memory_mb = 4096
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: firecell
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2}

  headGroupSpec:
    labels: {firecell: "off"}
    rayStartParams: {num-cpus: "0", include-dashboard: "false", disable-usage-stats: "true"}
    template:
      spec:
        containers:
          - name: head
            image: &image registry.example/firecell:0.1.0
            securityContext: &restricted
              runAsNonRoot: true
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
              seccompProfile: {type: RuntimeDefault}
            resources:
              limits: {cpu: "2", memory: 8Gi}

  workerGroupSpecs:
    - groupName: gateways
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          automountServiceAccountToken: false
          containers:
            - name: gateway
              image: *image
              # A gateway runs on a Ray node. KubeRay keeps a command that has `ray start` in it.
              command: [bash, -c]
              args:
                - >-
                  ray start --address "$RAY_ADDRESS" --num-cpus 0 --labels firecell=off --disable-usage-stats &&
                  exec firecell serve --cluster "$RAY_ADDRESS" --host 0.0.0.0 --backend process --log-format json
                  --config /etc/firecell/firecell.toml
              envFrom:
                - secretRef: {name: firecell-credentials}
              ports:
                - {name: http, containerPort: 8888}
              readinessProbe:
                httpGet: {path: /healthz, port: http}
              securityContext: *restricted
              resources:
                limits: {cpu: "2", memory: 2Gi}
              volumeMounts:
                - {name: configuration, mountPath: /etc/firecell, readOnly: true}
          volumes:
            - name: configuration
              configMap: {name: firecell}

    - groupName: sandboxes
      replicas: 2
      minReplicas: 2
      maxReplicas: 20
      # Below the container's limit, to leave room for Ray, the worker and its pool.
      rayStartParams: {memory: "30000000000", object-store-memory: "100000000", disable-usage-stats: "true"}
      template:
        spec:
          automountServiceAccountToken: false
          # Kubernetes unmasks /proc only in a pod that has a user namespace of its own.
          hostUsers: false
          terminationGracePeriodSeconds: 660
          containers:
            - name: node
              image: *image
              # A sandbox is made of new namespaces and mounts, which the runtime's profiles forbid, and mounts its
              # own /proc, which Linux allows only where none is masked. It then gets firecell's own seccomp filter.
              securityContext:
                runAsNonRoot: true
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
                seccompProfile: {type: Unconfined}
                appArmorProfile: {type: Unconfined}
                procMount: Unmasked
              env:
                - {name: FIRECELL_URL, value: "http://firecell:8888"}
                - name: FIRECELL_TOKEN
                  valueFrom: {secretKeyRef: {name: firecell-credentials, key: FIRECELL_TOKEN}}
                - name: POD_IP
                  valueFrom: {fieldRef: {fieldPath: status.podIP}}
              lifecycle:
                preStop:
                  exec:
                    command:
                      - bash
                      - -c
                      - firecell node drain --accept-loss "$(firecell node list | grep -wF "$POD_IP" | cut -d' ' -f1)"
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts:
                - {name: data, mountPath: /var/lib/firecell}
          volumes:
            - {name: data, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: firecell
spec:
  selector: {ray.io/cluster: firecell, ray.io/group: gateways}
  ports:
    - {name: http, port: 8888, targetPort: http}
---
# Ray's ports and the workers' are open only to the cluster's own pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: firecell-inside
spec:
  podSelector:
    matchLabels: {ray.io/cluster: firecell}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {ray.io/cluster: firecell}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: firecell-clients
spec:
  podSelector:
    matchLabels: {ray.io/cluster: firecell, ray.io/group: gateways}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8888}
---
# firecell's proxy already refuses the clouds' metadata address. This holds for what has escaped a sandbox too.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: firecell-no-metadata
spec:
  podSelector:
    matchLabels: {ray.io/cluster: firecell, ray.io/group: sandboxes}
  policyTypes: [Egress]
  egress:
    - to:
        - namespaceSelector: {}
        - ipBlock: {cidr: 0.0.0.0/0, except: [169.254.169.254/32]}
    # On GKE with Cloud DNS, that address is also the pods' resolver.
    - to:
        - ipBlock: {cidr: 169.254.169.254/32}
      ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
