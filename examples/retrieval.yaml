# autodeploy serve --models examples/retrieval.yaml
models:
  embed: sentence-transformers/all-MiniLM-L6-v2
  rerank: cross-encoder/ms-marco-MiniLM-L6-v2
  chat: HuggingFaceTB/SmolLM2-135M-Instruct
