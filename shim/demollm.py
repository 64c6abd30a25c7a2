"""The demo executor."""

from autodeploy.engine.deployment import Deployment
from autodeploy.engine.executor import Executor
from autodeploy.engine.loop import Engine


class DemoGenerationExecutor(Executor):
    def __init__(self, deployment: Deployment) -> None:
        super().__init__(Engine(deployment))
