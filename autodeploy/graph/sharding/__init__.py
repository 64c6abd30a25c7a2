"""Tensor and expert parallelism: shards one plan into a plan for each rank.

`shard_spec` proposes which rank owns which columns of each value. `assignment` decides what each rank computes, with
the per-op `rules`, and places the `collectives`. `rank_plan` then builds each rank's plan, on its own `weights`.
"""
