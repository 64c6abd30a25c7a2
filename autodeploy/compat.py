"""Keeps the module paths of release 0.1.0 importable after their modules have moved."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each released module that held a public class or function, and the module that holds it now.
MOVED_MODULES = {
    "autodeploy.args": "autodeploy.config.llm_args",
    "autodeploy.coded": "autodeploy.quantization.quantized_weight",
    "autodeploy.embedding": "autodeploy.inputs.embedding",
    "autodeploy.factories.sentences": "autodeploy.factories.sentence_transformers",
    "autodeploy.guided": "autodeploy.config.guided_decoding",
    "autodeploy.lora_request": "autodeploy.config.lora_request",
    "autodeploy.option_sources": "autodeploy.config.sources",
    "autodeploy.outputs": "autodeploy.core.outputs",
    "autodeploy.piece": "autodeploy.core.module_call",
    "autodeploy.pooling": "autodeploy.ops.pooling",
    "autodeploy.report": "autodeploy.core.report",
    "autodeploy.result": "autodeploy.llmapi.result",
    "autodeploy.sampling_params": "autodeploy.config.sampling_params",
    "autodeploy.serve.parsing.plan": "autodeploy.serve.parsing.answer_format",
    "autodeploy.speculative": "autodeploy.config.speculative",
    "autodeploy.torch_llm": "autodeploy.llmapi.torch_llm",
}
# The names that have changed in those modules. The old ones are added when the old path is imported.
RENAMED = {
    "autodeploy.args": {"stated_options": "explicit_options"},
    "autodeploy.coded": {"Coded": "QuantizedWeight"},
    "autodeploy.guided": {"GuideError": "GrammarError"},
    "autodeploy.option_sources": {"dtype_name": "normalize_dtype", "respelt": "normalize_aliases"},
    "autodeploy.outputs": {"Update": "EngineOutput"},
    "autodeploy.piece": {"Piece": "ModuleCall", "RunPiece": "RunModuleCall"},
    "autodeploy.pooling": {"Pool": "PoolingState"},
    "autodeploy.result": {"Mailbox": "OutputQueue"},
}


class MovedModuleImporter(MetaPathFinder, Loader):
    """Makes an old path a second name of the new module, so both give the same classes."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in MOVED_MODULES:
            return None
        return ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        moved = importlib.import_module(MOVED_MODULES[module.__name__])
        for old_name, new_name in RENAMED.get(module.__name__, {}).items():
            setattr(moved, old_name, getattr(moved, new_name))
        # The import system returns whatever stands in `sys.modules` once this has run.
        sys.modules[module.__name__] = moved
