"""The manifests for Kubernetes and KubeRay agree with the server, and with Kubernetes' schemas."""

import socket

import httpx
import pytest
import yaml

from autodeploy.cli import commands
from autodeploy.cli.ray_serve import configure
from autodeploy.ray_serve import _parsed
from autodeploy.replicas.scaling import ReplicaPlan
from tests.support import server
from tests.support.paths import EXAMPLES

RESOURCES = {each["kind"]: each for each in yaml.safe_load_all((EXAMPLES / "deploy/kubernetes.yaml").read_text())}
POD = RESOURCES["Deployment"]["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
RAY_SERVICE = yaml.safe_load((EXAMPLES / "ray/ray_service.yaml").read_text())["spec"]
(WORKERS,) = RAY_SERVICE["rayClusterConfig"]["workerGroupSpecs"]


def test_the_ports_and_the_times_agree_with_the_flags():
    args = commands._parse(["serve", "--port=8000", *CONTAINER["args"]])
    ports = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
    assert ports == {"http": args.port, "probes": args.probe_port}
    assert POD["metadata"]["annotations"]["prometheus.io/port"] == str(args.port)
    pause = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pause + args.drain_seconds < POD["spec"]["terminationGracePeriodSeconds"]


def test_each_of_kuberay_s_workers_has_room_for_a_replica_and_time_to_drain_it():
    (application,) = yaml.safe_load(RAY_SERVICE["serveConfigV2"])["applications"]
    settings, llm_options, scaling = configure(_parsed(application["args"]))
    reserved = ReplicaPlan(llm_options, scaling, has_gpus=False).deployment_options()["ray_actor_options"]
    pod = WORKERS["template"]["spec"]
    limits = pod["containers"][0]["resources"]["limits"]
    assert reserved["num_gpus"] == int(limits["nvidia.com/gpu"])
    assert reserved["num_cpus"] <= int(limits["cpu"])
    assert scaling.max_replicas == WORKERS["maxReplicas"]
    assert settings.drain_seconds < pod["terminationGracePeriodSeconds"]


@pytest.mark.heavy
def test_a_server_with_those_flags_answers_the_probes_and_the_scraper_without_a_key(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = [*CONTAINER["args"][1:], "--max-seq-len=64", "--host=127.0.0.1", f"--probe-port={port}"]
    (metric,) = RESOURCES["HorizontalPodAutoscaler"]["spec"]["metrics"]
    with server.process(checkpoint, *flags, api_key="key") as served, httpx.Client(trust_env=False) as client:
        urls = {"http": served.url, "probes": f"http://127.0.0.1:{port}"}
        for name in ("startupProbe", "readinessProbe", "livenessProbe"):
            probe = CONTAINER[name]["httpGet"]
            assert client.get(urls[probe["port"]] + probe["path"]).status_code == 200, name
        scraped = client.get(served.url + POD["metadata"]["annotations"]["prometheus.io/path"])
        assert f"\n{metric['pods']['metric']['name']}{{" in scraped.text


@pytest.mark.heavy
@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_each_resource_fits_its_schema(version):
    import kubernetes_validate

    groups = [RAY_SERVICE["rayClusterConfig"]["headGroupSpec"], WORKERS]
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}} | group["template"] for group in groups]
    for resource in [*RESOURCES.values(), *pods]:
        assert kubernetes_validate.validate(resource, version, strict=True) == version
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(RESOURCES["Service"] | {"spec": {"prots": []}}, version, strict=True)
