"""The flags that `autodeploy ray-serve` has beside those of `autodeploy serve`. They have Ray Serve's names."""

from autodeploy.cli.options import Flags, count
from autodeploy.cli.serve_flags import amount, seconds

# One for each field of Scaling.
SCALING: Flags = {
    "num_replicas": {"type": count, "metavar": "N", "help": "a fixed number of replicas (default: 1)"},
    "min_replicas": {"type": amount, "metavar": "N", "help": "the fewest replicas under autoscaling (default: 1)"},
    "max_replicas": {"type": count, "metavar": "N", "help": "the most replicas; it turns autoscaling on"},
    "target_ongoing_requests": {
        "type": count,
        "metavar": "N",
        "help": "the open requests for each replica that autoscaling aims at (default: half of max_batch_size)",
    },
    "upscale_delay_s": {"type": seconds, "metavar": "S", "help": "how long the load must be above that (default: 30)"},
    "downscale_delay_s": {"type": seconds, "metavar": "S", "help": "how long it must be below that (default: 600)"},
}
RAY_FLAGS: Flags = SCALING | {
    "app_name": {"metavar": "NAME", "help": "the name of the Serve application (default: autodeploy-HOSTNAME-PORT)"},
}
