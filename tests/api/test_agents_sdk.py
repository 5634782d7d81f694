"""OpenAI's Agents SDK on its default settings, but for the URL and its tracing."""

import asyncio
from typing import Literal

import agents
import pydantic

from tests.reciter import ANSWER, PREAMBLE
from tests.servers import NAME


class Sky(pydantic.BaseModel):
    state: Literal["clear"]
    warm: bool


def test_a_streamed_tool_loop_and_a_structured_answer(agent_server, monkeypatch):
    @agents.function_tool
    def weather(city: Literal["Oslo"]) -> str:
        """Tells the weather."""
        asked.append(city)
        return "Sun"

    async def run(output_type):
        agent = agents.Agent("forecaster", model=NAME, tools=[weather], output_type=output_type)
        result = agents.Runner.run_streamed(agent, "Hi")
        events = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
        texts = [event.delta for event in events if event.type == "response.output_text.delta"]
        return result.final_output, "".join(texts)

    async def main():
        assert await run(output_type=None) == (ANSWER, PREAMBLE + ANSWER)
        assert (await run(Sky))[0] == Sky(state="clear", warm=True)

    asked = []
    agents.set_tracing_disabled(True)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{agent_server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", agent_server.api_key)
    asyncio.run(main())
    assert asked == ["Oslo"] * 2
