# For compose.yaml.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: conceptserve
    static_configs:
      - targets: ["conceptserve:8002"]
