"""The compiler: from a model's own code to a plan of canonical ops for each rank.

`export` captures the plan, `pipeline` runs `passes` and `sharding` on it, and `probe` compares it with the model.
"""
