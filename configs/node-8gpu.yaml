# One node with eight 80 GB GPUs: a large model on four, and up to four copies of a small one.
#   QUIRE_API_KEY=... quire serve --config configs/node-8gpu.yaml
host: 0.0.0.0
device: cuda
max_model_len: 32768
models:
  - model: meta-llama/Llama-3.3-70B-Instruct
    served_model_name: large
    tensor_parallel_size: 4
  - model: meta-llama/Llama-3.1-8B-Instruct
    served_model_name: small
    min_replicas: 2
    max_replicas: 4
