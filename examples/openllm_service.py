"""Two BentoML services. In this folder: `bentoml serve openllm_service:runner`, or `openllm_service:Tutor`.

The variables MODEL and ADAPTER name another model, and an adapter that requests can ask for as "tuned".
"""

import os
from collections.abc import AsyncGenerator

import bentoml

from autodeploy.shim.openllm import Runner

adapters = {os.environ["ADAPTER"]: "tuned"} if "ADAPTER" in os.environ else None
runner = Runner(os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"), adapter_map=adapters, max_new_tokens=24)


@bentoml.service
class Tutor:
    model = bentoml.depends(runner)

    @bentoml.api
    async def ask(self, question: str) -> AsyncGenerator[str, None]:
        async for chunk in self.model.generate_iterator(f"Q: {question}\nA:"):
            yield chunk
