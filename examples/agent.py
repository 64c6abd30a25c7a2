"""Runs an agent of the OpenAI Agents SDK, with one tool, against a local server.

pip install openai-agents
autodeploy serve ibm-granite/granite-3.1-1b-a400m-instruct
python examples/agent.py
"""

import argparse

from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI, OpenAI


@function_tool
def get_weather(city: str) -> str:
    """Returns the weather in a city."""
    print(f"The tool runs for {city}.")
    return "Sunny, 23 degrees"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base_url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--api_key", default="unused")
    args = parser.parse_args()

    set_tracing_disabled(True)  # Otherwise the SDK sends each run to OpenAI.
    connection = {"base_url": args.base_url, "api_key": args.api_key}
    model_name = OpenAI(**connection).models.list().data[0].id
    agent = Agent(
        name="Assistant",
        instructions="You are a helpful assistant.",
        model=OpenAIResponsesModel(model_name, AsyncOpenAI(**connection)),
        tools=[get_weather],
    )
    print(Runner.run_sync(agent, "What is the weather in Oslo?").final_output)


if __name__ == "__main__":
    main()
