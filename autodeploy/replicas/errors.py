"""The error after which the front sends a request again."""


class ReplicaLostError(Exception):
    """The replica has died or failed, so another must take the call."""
