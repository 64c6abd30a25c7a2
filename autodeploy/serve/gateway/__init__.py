"""Several models in one server. docs/serving/several-models.md describes how to use it.

Each model runs the ordinary server in a process of its own (`model_main`), on a Unix socket. The *gateway* has the
port. It finds the model that a request names (`app`), has it loaded (`pool`), and relays the request and its response
(`relay`). So a route knows nothing of other models, a crash ends only one of them, and a model that is unloaded leaves
nothing behind, not even a CUDA context.
"""
