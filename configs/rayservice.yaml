# Quire on Kubernetes, with the KubeRay operator. Push the image of docker/Dockerfile.cuda to your
# registry and name it below, then:
#   kubectl create secret generic quire --from-literal=api-key=...
#   kubectl apply -f configs/rayservice.yaml
# Clients use http://quire-serve-svc:8000.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: quire
spec:
  serveConfigV2: |
    proxy_location: HeadOnly
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: gateway
        import_path: serve_app:gateway
        route_prefix: /
        args: {batch_dir: /data/batches}
      - name: chat  # One application like this for each model.
        import_path: serve_app:build
        route_prefix: /-/chat
        args:
          model: Qwen/Qwen3-8B
          served_model_name: chat
          device: cuda
          min_replicas: 1
          max_replicas: 8
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # Ray starts only with a token, and this has KubeRay make one.
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: &image quire:cuda
              env: &env
                - name: QUIRE_API_KEY
                  valueFrom: {secretKeyRef: {name: quire, key: api-key}}
                # What `quire serve` would set; cluster/ray_support/environment.py gives the reasons.
                - {name: RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD, value: "0"}
                - {name: RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP, value: "0"}
                - {name: RAY_SERVE_FREEZE_GC_ON_STARTUP, value: "1"}
                - {name: RAY_SERVE_LOG_TO_STDERR, value: "0"}
                - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
                - {name: RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S, value: "2"}
                - {name: RAY_SERVE_MAX_QUEUE_LENGTH_RESPONSE_DEADLINE_S, value: "10"}
                - {name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "60"}
                - {name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S, value: "0.25"}
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                - name: RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH
                  value: cluster.ray_support.haproxy.install
                - {name: RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S, value: "5"}
                - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "7200"}
                - {name: RAY_SERVE_PORT_QUARANTINE_S, value: "60"}
                - name: RAY_SERVE_HAPROXY_BALANCE_ALGORITHM
                  value: |-
                    leastconn
                    no option splice-request
                    option srvtcpka
                    srvtcpka-idle 10s
                    srvtcpka-intvl 5s
                    srvtcpka-cnt 3
                - {name: RAY_SERVE_HAPROXY_BROADCAST_COALESCE_S, value: "0.5"}
                - {name: RAY_SERVE_HAPROXY_INGRESS_REQUEST_ROUTER_TIMEOUT_S, value: "60"}
                - {name: RAY_SERVE_HAPROXY_INGRESS_REQUEST_ROUTER_BUFSIZE, value: "1048576"}
                # HAProxy won't start unless it may open two and a half files for each.
                - {name: RAY_SERVE_HAPROXY_MAXCONN, value: "6000"}
                - {name: RAY_SERVE_HAPROXY_METRICS_ENABLED, value: "0"}
                - {name: RAY_SERVE_HAPROXY_LOG_TARGET, value: "/dev/null"}
                - {name: RAY_worker_niceness, value: "0"}
              ports:
                - {name: gcs, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: client, containerPort: 10001}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              emptyDir: {}  # With a persistent volume, batches outlive the head.
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 600
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
                # Give it no readinessProbe. The Service sends traffic to every ready worker, and only
                # the head has a proxy. KubeRay's own probe asks for one, so workers stay unready.
