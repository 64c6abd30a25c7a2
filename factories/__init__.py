"""Model factories, which build a model and read its weights and tokenizer. Imported as `autodeploy.factories`."""

from autodeploy.core.module_call import ModuleCall
from autodeploy.factories.base import ExportInfo, ModelFactory, ModelFactoryRegistry, OpenModel
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory
from autodeploy.factories.classification import (
    CausalLMRerankerFactory,
    SequenceClassificationFactory,
    TokenClassificationFactory,
)
from autodeploy.factories.image_text import AutoModelForImageTextToTextFactory
from autodeploy.factories.sentence_transformers import SentenceTransformerFactory
from autodeploy.factories.trtllm_names import register_trtllm_names
from autodeploy.quantization.quantized_weight import QuantizedWeight

register_trtllm_names()

__all__ = [
    "AutoModelForCausalLMFactory",
    "AutoModelForImageTextToTextFactory",
    "CausalLMRerankerFactory",
    "ExportInfo",
    "ModelFactory",
    "ModelFactoryRegistry",
    "ModuleCall",
    "OpenModel",
    "QuantizedWeight",
    "SentenceTransformerFactory",
    "SequenceClassificationFactory",
    "TokenClassificationFactory",
]
