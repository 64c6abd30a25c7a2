# autodeploy serve --models examples/several_models.yaml
models:
  chat:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    max_seq_len: 4096
    keep_loaded: true
  embed:
    model: sentence-transformers/all-MiniLM-L6-v2
    idle_seconds: 300
