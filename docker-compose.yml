# docker compose up                        opserve on :8000, Prometheus on :9090, Grafana on :3000
# docker compose --profile traffic up      with requests to the demo model
# docker compose --profile gpu up          with a second server on the GPUs, on :8001
# docker compose logs keys                 the keys and Grafana's password
name: opserve

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-after-keys: &after-keys
  keys: {condition: service_completed_successfully}

x-server: &server
  <<: *confined
  # A key that cannot be read stops the start, since an empty key would mean no key.
  entrypoint:
    - sh
    - -ec
    - |
      OPSERVE_API_KEY=$$(cat /keys/api/key)
      OPSERVE_ADMIN_KEY=$$(cat /keys/admin/key)
      export OPSERVE_API_KEY OPSERVE_ADMIN_KEY
      exec opserve serve --demo
  init: true
  restart: unless-stopped
  # The longest run (60 s), and 20 s for the server to end its processes.
  stop_grace_period: 80s
  depends_on: *after-keys
  tmpfs: [/tmp]
  volumes:
    - store:/data
    - api-key:/keys/api:ro
    - admin-key:/keys/admin:ro
  networks:
    default:
      # Prometheus scrapes every address behind this name.
      aliases: [servers]

services:
  keys:
    <<: *confined
    build: {context: ., target: cpu}
    entrypoint: [python, /keys.py, /keys]
    # New volumes belong to root.
    user: "0"
    network_mode: none
    volumes:
      - ./deploy/compose/keys.py:/keys.py:ro
      - api-key:/keys/api
      - admin-key:/keys/admin
      - grafana-key:/keys/grafana

  opserve:
    <<: *server
    build: {context: ., target: cpu}
    ports: ["127.0.0.1:8000:8000"]

  opserve-gpu:
    <<: *server
    profiles: [gpu]
    build: {context: ., target: cuda}
    environment: {OPSERVE_DEVICES: gpu}
    ports: ["127.0.0.1:8001:8000"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  traffic:
    <<: *confined
    profiles: [traffic]
    build: {context: ., target: cpu}
    entrypoint: [python, /traffic.py, "http://servers:8000", /keys/api/key]
    init: true
    healthcheck: {disable: true}
    depends_on:
      opserve: {condition: service_healthy}
    volumes:
      - ./deploy/compose/traffic.py:/traffic.py:ro
      - api-key:/keys/api:ro

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    depends_on: *after-keys
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - api-key:/keys/api:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    depends_on: *after-keys
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /keys/grafana/key
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/overview.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    tmpfs: [/tmp]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana-key:/keys/grafana:ro
      - grafana:/var/lib/grafana

# A volume for each key, so that no container sees a key it does not need.
volumes:
  api-key:
  admin-key:
  grafana-key:
  store:
  prometheus:
  grafana:
