"""What `to_runner` gives: a service of today's BentoML, with the attributes of OpenLLM's runner."""

import inspect
import re
import traceback
from collections.abc import Mapping
from typing import Any, NoReturn

from autodeploy.errors import OptionError, suggestion
from autodeploy.shim.openllm.extras import needing
from autodeploy.shim.openllm.llm import LLM
from autodeploy.shim.openllm.service import Routes
from autodeploy.shim.openllm.store import StoredModel, Tag

with needing("bentoml", "bentoml"):
    import bentoml
    from _bentoml_sdk.service.config import ServiceConfig

_TIMEOUT = 3600  # In seconds. BentoML's own minute would cut long answers short.
_GONE = {
    "max_batch_size": "The engine batches by itself; give max_batch_size to from_pretrained.",
    "max_latency_ms": "The engine batches by itself, and never waits for a batch to fill.",
    "models": "The service reads the model from the local store.",
    "scheduling_strategy": "Use workers and resources.",
}
_OLD_METHODS = ("generate", "generate_one", "generate_iterator", "embeddings", "embed", "set_adapter")


class LLMRunner(bentoml.Service):  # type: ignore[misc, type-arg]
    @property
    def llm(self) -> LLM:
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
        return self.llm.ensure_model_id_exists()

    def init_local(self, quiet: bool = False) -> None:
        self.llm.apply_adapter()

    def __getattr__(self, name: str) -> NoReturn:
        advice = " Call runner.llm in this process, or use bentoml.depends(runner) in a service."
        raise AttributeError(f"The runner has no {name!r}.{advice if name in _OLD_METHODS else ''}")


def make_runner(llm: LLM, options: Mapping[str, Any]) -> LLMRunner:
    options = {name: value for name, value in options.items() if value is not None}
    known = {*ServiceConfig.__annotations__, *inspect.signature(bentoml.service).parameters}
    for name in options.keys() - known:
        advice = f" {_GONE[name]}" if name in _GONE else suggestion(name, known)
        raise OptionError(f"A BentoML service has no option {name!r}.{advice}")
    options.setdefault("name", f"llm-{re.sub('[^a-z0-9]+', '-', llm.llm_type.lower())[:50]}-runner")
    options["traffic"] = {"timeout": _TIMEOUT} | options.get("traffic", {})
    runner = bentoml.service(service_class=LLMRunner, **options)(type("Routes", (Routes,), {"llm": llm}))
    runner._caller_module = _calling_module()  # There BentoML's workers look for the variable that holds it.
    return runner


def _calling_module() -> str:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(name for name in modules if not name.startswith(f"{__package__}."))
