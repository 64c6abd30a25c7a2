"""One HTTP API over replicas that Ray Serve places, restarts and scales. docs/serving/ray.md describes how to use it.

The *front* is the usual server around a `front.FrontLLM`, which has the model's tokenizer and no weights. Its
`executor.FailoverExecutor` sends each request to a `replica.Replica`, which `router.PrefixAndLoadRouter` chooses, and
repeats it on another if that one is lost. Streamed tokens come back through the `mailbox`. Only `router` and
`deployments` import Ray.
"""
