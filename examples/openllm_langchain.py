"""Streams an answer through a LangChain chain. Usage: openllm_langchain.py [MODEL]"""

import sys

from langchain_core.prompts import PromptTemplate

from autodeploy.shim.openllm import LLM
from autodeploy.shim.openllm.langchain import OpenLLM


def main(model_id: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with LLM.from_pretrained(model_id, max_new_tokens=24) as llm:
        chain = PromptTemplate.from_template("Q: Why is {thing}?\nA: Because") | OpenLLM(llm=llm)
        for chunk in chain.stream({"thing": "the sea salty"}):
            print(chunk, end="", flush=True)
        print()


main(*sys.argv[1:])
