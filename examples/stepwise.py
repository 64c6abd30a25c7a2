"""Drives the engine a step at a time, and then with asyncio. Usage: stepwise.py --model MODEL [--help]"""

import argparse
import asyncio

from autodeploy import AsyncLLMEngine, EngineArgs, LLMEngine, SamplingParams, TextPrompt, TokensPrompt


def run_in_steps(engine: LLMEngine) -> None:
    """Adds a request before each step, and prints those that finish."""
    waiting = [
        ("text", "The capital of France is", SamplingParams(max_tokens=8)),
        ("sampled", TextPrompt(prompt="Once upon a time"), SamplingParams(max_tokens=8, temperature=0.8)),
        ("tokens", TokensPrompt(prompt_token_ids=engine.tokenizer.encode("1, 2, 3,")), SamplingParams(max_tokens=8)),
    ]
    while waiting or engine.has_unfinished_requests():
        if waiting:
            engine.add_request(*waiting.pop(0))
        for output in engine.step():
            if output.finished:
                print(f"{output.request_id}: {output.outputs[0].text!r}")


async def stream(engine: AsyncLLMEngine) -> None:
    """Prints the text of one request as it grows."""
    async for output in engine.generate("The sky is", SamplingParams(max_tokens=4), "streamed"):
        print(f"{output.request_id}: {output.outputs[0].text!r}")


def main() -> None:
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser(description=__doc__))
    with LLMEngine.from_engine_args(EngineArgs.from_cli_args(parser.parse_args())) as engine:
        run_in_steps(engine)
        asyncio.run(stream(AsyncLLMEngine.from_llm(engine.llm)))


if __name__ == "__main__":
    main()
