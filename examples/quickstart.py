"""Completes a text and answers a chat, in one batch."""

from autodeploy import LLM, SamplingParams

with LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct", backend="_autodeploy") as llm:
    chat = {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    for result in llm.generate(["The capital of France is", chat], SamplingParams(max_tokens=32)):
        print(result.outputs[0].text)
