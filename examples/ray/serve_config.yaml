# The OpenAI-compatible API over one to four replicas. On a cluster that is running:
#   serve run examples/ray/serve_config.yaml
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: smollm
    import_path: autodeploy.ray_serve:build_app
    args: # The flags of `autodeploy ray-serve`.
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      num_threads: 1
      max_seq_len: 4096
      max_replicas: 4
      target_ongoing_requests: 8
