"""Agent frameworks, with their default settings, run a tool on a real model whose template cannot write calls."""

import asyncio
import sys

import openai
import pytest

from autodeploy import LLM
from tests.support import jobs, server
from tests.support.paths import EXAMPLES

pytestmark = pytest.mark.heavy

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "What is the weather in Oslo?"


@pytest.fixture(scope="module")
def served():
    with LLM(MODEL, max_seq_len=1024, max_batch_size=2, seed=0) as llm, server.thread(llm) as served:
        yield served


@pytest.fixture
def cities():
    return []


@pytest.fixture
def get_weather(cities):
    def get_weather(city: str) -> str:
        """Returns the weather in a city."""
        cities.append(city)
        return "Sunny, 23 degrees"

    return get_weather


def test_the_example_runs_its_tool(served):
    pytest.importorskip("agents")
    with jobs.running(sys.executable, EXAMPLES / "agent.py", "--base_url", f"{served.url}/v1") as job:
        assert job.status() == 0, job.output
    assert "The tool runs for Oslo." in job.output
    assert "23" in job.output


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_agents_sdk_streams_two_turns(served, get_weather, cities, api):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)

    async def converse():
        async with openai.AsyncOpenAI(**served.client_options) as client:
            model = getattr(agents, api)(MODEL, client)
            agent = agents.Agent(name="Assistant", model=model, tools=[agents.function_tool(get_weather)])
            history = []
            for question in (QUESTION, "What is the weather in Paris?"):
                result = agents.Runner.run_streamed(agent, [*history, {"role": "user", "content": question}])
                async for _ in result.stream_events():
                    pass
                assert "23" in result.final_output
                history = result.to_input_list()

    asyncio.run(converse())
    assert cities == ["Oslo", "Paris"]


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatModel"])
def test_pydantic_ai(served, get_weather, cities, api):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    async def ask():
        async with openai.AsyncOpenAI(**served.client_options) as client:
            model = getattr(models, api)(MODEL, provider=OpenAIProvider(openai_client=client))
            return await pydantic_ai.Agent(model, tools=[get_weather]).run(QUESTION)

    assert "23" in asyncio.run(ask()).output
    assert cities == ["Oslo"]
