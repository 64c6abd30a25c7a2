"""Streams two sampled answers at once with asyncio. Usage: streaming.py [MODEL]"""

import asyncio
import sys

from autodeploy import LLM, SamplingParams


async def ask(llm: LLM, name: str, question: str) -> None:
    """Prints each new part of the answer to a question."""
    chat = {"messages": [{"role": "user", "content": question}]}
    params = SamplingParams(max_tokens=16, temperature=0.7, top_p=0.9, seed=1)
    async for result in llm.generate_async(chat, params, streaming=True):
        print(f"{name}: {result.outputs[0].text_diff!r}")


async def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with LLM(model=model) as llm:
        await asyncio.gather(ask(llm, "sea", "Why is the sea salty?"), ask(llm, "moon", "What is the moon made of?"))


asyncio.run(main(*sys.argv[1:]))
