global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: opserve
    authorization:
      credentials_file: /keys/api/key
    dns_sd_configs:
      - {names: [servers], type: A, port: 8000, refresh_interval: 10s}
