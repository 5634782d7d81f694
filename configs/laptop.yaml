# quire serve --config configs/laptop.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_model_len: 4096
max_num_seqs: 16
