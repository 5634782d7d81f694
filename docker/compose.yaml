# A Ray head, a worker, Quire on both, Prometheus and Grafana, with the CPU image:
#   export QUIRE_API_KEY=$(openssl rand -hex 16) RAY_AUTH_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml up --build
name: quire

x-node: &node
  image: quire:cpu
  init: true
  shm_size: 2gb
  volumes: [data:/data]
  environment:
    QUIRE_API_KEY: ${QUIRE_API_KEY:?choose an API key}
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?choose a token for Ray}

services:
  head:
    <<: *node
    build: {context: .., dockerfile: docker/Dockerfile.cpu}
    command:
      - bash
      - -c
      - >-
        ray start --head --port 6379 --num-cpus 0 --ray-client-server-port 10001
        && until ray status 2>/dev/null | grep -q ' CPU'; do sleep 2; done
        && quire serve ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} --address auto
        --host 0.0.0.0 --max-replicas 2 --batch-dir /data/batches
        && sleep infinity
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:10001:10001"]

  worker:
    <<: *node
    depends_on: [head]
    restart: on-failure
    command: [ray, start, --address, "head:6379", --block]

  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [api_key]
    volumes: ["./prometheus.yaml:/etc/prometheus/prometheus.yml:ro"]

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/quire.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/quire.yaml:ro
      - ./grafana/quire.json:/var/lib/grafana/dashboards/quire.json:ro

secrets:
  api_key: {environment: QUIRE_API_KEY}

volumes:
  data:
