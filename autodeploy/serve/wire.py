"""JSON as it is sent."""

import json
from typing import Any

from starlette.responses import Response

# All ASCII, since some clients split a stream's lines at U+2028, and a lone surrogate has no UTF-8.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content).encode()
