global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: packwell
    authorization:
      credentials_file: packwell-token
    static_configs:
      - targets: ["packwell:8080"]
