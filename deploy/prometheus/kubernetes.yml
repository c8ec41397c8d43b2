# For a Prometheus in the cluster, which must be allowed to list and watch the namespace's pods.
rule_files: [alerts.yml]

scrape_configs:
  - job_name: conceptserve
    scrape_interval: 15s # the autoscaler's one-minute rate needs several samples
    kubernetes_sd_configs:
      - role: pod
        namespaces:
          names: [conceptserve]
    relabel_configs:
      - action: keep
        source_labels:
          - __meta_kubernetes_pod_label_app_kubernetes_io_name
          - __meta_kubernetes_pod_container_port_name
          - __meta_kubernetes_pod_phase
        regex: conceptserve;metrics;Running
      # prometheus-adapter finds a pod's series by these two labels.
      - source_labels: [__meta_kubernetes_namespace]
        target_label: namespace
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: pod
