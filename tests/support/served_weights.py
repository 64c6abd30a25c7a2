"""The reference model for an `LLM` that quantized its weights."""

from autodeploy.quantization.quantized_weight import as_weight
from tests.support import tiny


def with_served_weights(llm, folder):
    """The model of transformers from `folder`, with the dequantized weights that `llm` serves."""
    module = tiny.reference(folder)
    module.load_state_dict({name: as_weight(llm._source.read(x)) for name, x in llm._source.exported.names.items()})
    return module
