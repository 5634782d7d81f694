global:
  scrape_interval: 5s
scrape_configs:
  - job_name: quire
    authorization:
      credentials_file: /run/secrets/api_key
    static_configs:
      - targets: ["head:8000"]
