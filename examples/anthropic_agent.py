"""An agent that runs a tool, with Anthropic's client.

autodeploy serve ibm-granite/granite-3.1-1b-a400m-instruct
python examples/anthropic_agent.py http://localhost:8000
"""

import sys

import anthropic

client = anthropic.Anthropic(base_url=sys.argv[1], api_key="none")


@anthropic.beta_tool
def get_weather(city: str) -> str:
    """Returns the weather in a city.

    Args:
        city: The city's name.
    """
    return f"It is 4 degrees and rainy in {city}."


runner = client.beta.messages.tool_runner(
    model="any",
    max_tokens=256,
    max_iterations=4,
    tools=[get_weather],
    messages=[{"role": "user", "content": "What is the weather in Oslo?"}],
    extra_body={"temperature": 0},
)
for message in runner:
    for block in message.content:
        if block.type == "tool_use":
            print(f"{block.name}({block.input})")
        elif block.type == "text":
            print(block.text)
