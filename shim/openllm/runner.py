"""What `to_runner` returns: a service of today's BentoML, with the attributes of OpenLLM's runner."""

import inspect
import re
import traceback
from collections.abc import Mapping
from typing import Any, NoReturn

from autodeploy.errors import OptionError, suggestion
from autodeploy.shim.openllm.extras import requires_extra
from autodeploy.shim.openllm.llm import LLM
from autodeploy.shim.openllm.service import Routes
from autodeploy.shim.openllm.store import StoredModel, Tag

with requires_extra("bentoml", "bentoml"):
    import bentoml
    from _bentoml_sdk.service.config import ServiceConfig

_TIMEOUT = 3600  # In seconds. BentoML's own minute would cut long completions short.
# Options of OpenLLM's runner that a service lacks, each with advice.
_REMOVED_OPTIONS = {
    "max_batch_size": "The engine batches by itself; give max_batch_size to from_pretrained.",
    "max_latency_ms": "The engine batches by itself, and never waits for a batch to fill.",
    "models": "The service reads the model from the local store.",
    "scheduling_strategy": "Use workers and resources.",
}
_OLD_METHODS = ("generate", "generate_one", "generate_iterator", "embeddings", "embed", "set_adapter")


class LLMRunner(bentoml.Service):  # type: ignore[misc, type-arg]
    """A BentoML service for one model. Serve it, or pass it to `bentoml.depends`."""

    @property
    def llm(self) -> LLM:
        """The model, for calls in this process."""
        return self.inner.llm

    @property
    def llm_type(self) -> str:
        return self.llm.llm_type

    @property
    def llm_tag(self) -> Tag:
        return self.llm.tag

    @property
    def identifying_params(self) -> dict[str, Any]:
        return self.llm.identifying_params

    def download_model(self) -> StoredModel:
        """Downloads the model and its adapters, unless they have been imported."""
        return self.llm.ensure_model_id_exists()

    def init_local(self, quiet: bool = False) -> None:
        """Loads the model in this process. `quiet` is accepted for compatibility, and ignored."""
        self.llm.apply_adapter()

    def __getattr__(self, name: str) -> NoReturn:
        message = f"The runner has no {name!r}."
        if name in _OLD_METHODS:
            message += " Call runner.llm in this process, or use bentoml.depends(runner) in a service."
        raise AttributeError(message)


def make_runner(llm: LLM, options: Mapping[str, Any]) -> LLMRunner:
    """Creates the service for `llm`, with the options of `bentoml.service`."""
    options = {name: value for name, value in options.items() if value is not None}
    known = {*ServiceConfig.__annotations__, *inspect.signature(bentoml.service).parameters}
    for name in options.keys() - known:
        advice = f" {_REMOVED_OPTIONS[name]}" if name in _REMOVED_OPTIONS else suggestion(name, known)
        raise OptionError(f"A BentoML service has no option {name!r}.{advice}")
    model_name = re.sub("[^a-z0-9]+", "-", llm.llm_type.lower())[:50]
    options.setdefault("name", f"llm-{model_name}-runner")
    options["traffic"] = {"timeout": _TIMEOUT} | options.get("traffic", {})
    routes = type("Routes", (Routes,), {"llm": llm})
    runner = bentoml.service(service_class=LLMRunner, **options)(routes)
    runner._caller_module = _calling_module()  # There BentoML's workers look for the variable that holds it.
    return runner


def _calling_module() -> str:
    """Returns the name of the nearest module on the call stack that is outside this package."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(name for name in modules if not name.startswith(f"{__package__}."))
