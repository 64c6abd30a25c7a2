"""The web page at /, for trying the model. Its files need no API key, but the report that it shows does."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import APIRouter, Response

from autodeploy.serve.json_response import JsonResponse
from autodeploy.serve.service import CurrentService

router = APIRouter(include_in_schema=False)
files_router = APIRouter(include_in_schema=False)  # It needs no model.

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none';"
        " form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_NAME_WIDTH = 16  # Of the first column in a report's text.


def _file(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = files(__name__).joinpath(name).read_bytes()

    async def send() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return send


files_router.add_api_route("/", _file("index.html", "text/html"))
files_router.add_api_route("/page/style.css", _file("style.css", "text/css"))
files_router.add_api_route("/page/script.js", _file("script.js", "text/javascript"))
router.include_router(files_router)


@router.get("/report")
async def report(service: CurrentService) -> Response:
    """Returns what the page shows of the model: its name, whether it takes images, and the rows of its `Report`."""
    report = service.llm.report
    rows = [(line[:_NAME_WIDTH].rstrip(), line[_NAME_WIDTH:]) for line in str(report).splitlines()]
    return JsonResponse({"model": service.model_name, "takes_images": report.takes_images, "report": rows})
