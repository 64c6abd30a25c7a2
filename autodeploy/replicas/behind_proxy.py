"""What the front needs to behave as the usual server does when it runs as a deployment, behind Serve's proxy."""

import logging

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from autodeploy.serve.request_record import ID_HEADER


class BehindProxyMiddleware:
    """Takes the application's `route_prefix` off each path, and leaves it to the proxy to return the request's id."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return

        async def send_without_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [header for header in message["headers"] if header[0] != ID_HEADER.encode()]
            await send(message)

        path = scope["path"].removeprefix(scope.get("root_path", ""))
        await self.app({**scope, "path": path, "root_path": ""}, receive, send_without_id)


def log_through_serve() -> None:
    """Gives our log the level, the format and the files of Serve's, which are all that `logging_config` sets."""
    ours = logging.getLogger("autodeploy")
    serves = logging.getLogger("ray.serve")
    ours.setLevel(serves.level)
    ours.handlers = serves.handlers  # The same list, since Serve refills it when the config changes.
    ours.propagate = False
