# A Ray cluster whose autoscaler adds GPU nodes. On its head:
#   QUIRE_API_KEY=... quire serve --config configs/autoscaled.yaml
address: auto
host: 0.0.0.0
device: cuda  # Said outright, since the cluster may have no GPU yet.
max_model_len: 32768
models:
  - model: meta-llama/Llama-3.1-8B-Instruct
    served_model_name: chat
    min_replicas: 1
    max_replicas: 16
    target_load: 0.7
  - model: Qwen/Qwen3-30B-A3B
    served_model_name: reasoner
    tensor_parallel_size: 2
    min_replicas: 0
    max_replicas: 4
    downscale_delay_s: 900
