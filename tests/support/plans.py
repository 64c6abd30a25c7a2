"""Makes the plan of a checkpoint, and looks into a plan."""

from autodeploy import LlmArgs
from autodeploy.graph.export.capture import capture
from tests.support import tiny


def plan_of(folder):
    """Captures a checkpoint, and runs every pass on it for one rank."""
    factory = LlmArgs(model=folder).create_factory()
    model = factory.open_model()
    (info,) = factory.get_export_infos(model.module)
    plan = capture(model.module, info.forward, info.embedding)
    tiny.run_passes(plan)
    return plan


def nodes_of(plan, *ops):
    """Returns the runtime nodes that have one of these ops, in the order in which they run."""
    return [node for node in plan.runtime_nodes() if node.op in ops]
