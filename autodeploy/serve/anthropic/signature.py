"""The signature of a thinking block, which clients send back unread. It proves nothing, but can carry the reasoning."""

import base64

_PREFIX = "autodeploy:"  # Some clients drop a block whose signature is empty.


def encode(reasoning: str) -> str:
    """Returns a signature that holds this text."""
    return _PREFIX + base64.b64encode(reasoning.encode(errors="replace")).decode()


def decode(signature: str) -> str:
    """Returns the text in a signature. That of another server has none.

    Raises:
        ValueError: If it is one of ours, and is damaged.
    """
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise ValueError("The signature is damaged. Send the block back as it came.") from None
