"""Where models come from. Imported as `autodeploy.factories`."""

from autodeploy.factories.base import ExportInfo, ModelFactory, ModelFactoryRegistry, OpenModel
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory

__all__ = ["AutoModelForCausalLMFactory", "ExportInfo", "ModelFactory", "ModelFactoryRegistry", "OpenModel"]
