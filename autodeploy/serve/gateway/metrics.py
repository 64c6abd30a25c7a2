"""The gateway's Prometheus page: the series of all loaded models, and those of the pool."""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from autodeploy.serve.gateway.pool import ModelPool
from autodeploy.serve.metrics import error_family, render

_LABEL = "model_name"


def render_metrics(pool: ModelPool, pages: Mapping[str, str], error_counts: Mapping[int, int]) -> bytes:
    """Merges the pages of the models, given by name. Prometheus wants all series of one name to stand together."""
    own = [*_pool_families(pool), *ProcessCollector(registry=None).collect(), error_family("", error_counts)]
    families = {family.name: family for family in own}
    for name, page in pages.items():
        for family in text_string_to_metric_families(page):
            samples = [sample._replace(labels={_LABEL: name} | sample.labels) for sample in family.samples]
            family.samples = []
            families.setdefault(family.name, family).samples += samples
    return render(families.values())


def _pool_families(pool: ModelPool) -> Iterator[Metric]:
    loaded = GaugeMetricFamily("autodeploy_model_loaded", "Whether the model is loaded.", labels=[_LABEL])
    memory = GaugeMetricFamily("autodeploy_model_resident_bytes", "Host memory, over its ranks.", labels=[_LABEL])
    loads = CounterMetricFamily("autodeploy_model_loads", "Times that it was loaded.", labels=[_LABEL])
    failures = CounterMetricFamily("autodeploy_model_failures", "Crashes and failed loads.", labels=[_LABEL])
    for name, model in pool.models.items():
        process = model.process
        loaded.add_metric([name], model.status == "loaded")
        memory.add_metric([name], process.memory().resident if process else 0)
        loads.add_metric([name], model.num_loads)
        failures.add_metric([name], model.num_failures)
    yield from (loaded, memory, loads, failures)
