"""Checks that agents' clients finish a tool loop with `tightfit serve`, with only their address changed.

Each client gets one tool, whose result the model cannot guess, and passes if its final answer has that result. The
clients are not among tightfit's dependencies:

    pip install anthropic openai-agents "pydantic-ai-slim[openai,anthropic]"

Unknown flags go to the server.
"""

import argparse
import asyncio
import json
import os
from collections.abc import Callable
from typing import Any

import openai

from benchmarks.support.server_process import start_server

QUESTION = "What is the weather in Paris? Use the get_weather tool."
DEGREES = "17"
DESCRIPTION = "Returns the weather in a city."
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
MAX_TURNS = 4
MAX_TOKENS = 200
EVENT_LOOP = asyncio.Runner()  # one for all runs, since openai-agents keeps its connections between them


def get_weather(city: str) -> str:
    """Returns the weather in a city."""
    return f"It is {DEGREES} degrees and foggy in {city}."


def openai_responses(model: str, *, stream: bool) -> str:
    client = openai.OpenAI()
    tool = {"type": "function", "name": "get_weather", "description": DESCRIPTION, "parameters": PARAMETERS}
    items: list[Any] = [{"role": "user", "content": QUESTION}]
    request: dict[str, Any] = {"model": model, "input": items, "tools": [tool], "temperature": 0}
    for _ in range(MAX_TURNS):
        if stream:
            with client.responses.stream(**request) as events:
                response = events.get_final_response()
        else:
            response = client.responses.create(**request)
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        items += response.output
        for call in calls:
            output = get_weather(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
    raise RuntimeError("The model kept calling its tool.")


def anthropic_messages(model: str, *, stream: bool) -> str:
    import anthropic

    client = anthropic.Anthropic()
    tool = {"name": "get_weather", "description": DESCRIPTION, "input_schema": PARAMETERS}
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    request: dict[str, Any] = {"model": model, "messages": messages, "tools": [tool], "max_tokens": MAX_TOKENS}
    for _ in range(MAX_TURNS):
        if stream:
            with client.messages.stream(**request, extra_body={"temperature": 0}) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**request, extra_body={"temperature": 0})
        if message.stop_reason != "tool_use":
            return "".join(block.text for block in message.content if block.type == "text")
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": get_weather(**block.input)}
            for block in message.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    raise RuntimeError("The model kept calling its tool.")


def openai_agents(model: str, *, stream: bool) -> str:
    import agents

    agents.set_tracing_disabled(True)  # it would send its traces to OpenAI
    agent = agents.Agent(
        name="Forecaster",
        model=model,
        tools=[agents.function_tool(get_weather)],
        model_settings=agents.ModelSettings(temperature=0),
    )

    async def run() -> str:
        if not stream:
            return str((await agents.Runner.run(agent, QUESTION, max_turns=MAX_TURNS)).final_output)
        result = agents.Runner.run_streamed(agent, QUESTION, max_turns=MAX_TURNS)
        async for _ in result.stream_events():
            pass
        return str(result.final_output)

    return EVENT_LOOP.run(run())


def pydantic_ai_agent(provider: str) -> Callable[..., str]:
    def run(model: str, *, stream: bool) -> str:
        import pydantic_ai

        async def take_events(context: Any, events: Any) -> None:
            async for _ in events:
                pass

        settings: Any = {"extra_body": {"min_p": 1}}  # greedy, since it drops a temperature for Anthropic
        agent = pydantic_ai.Agent(f"{provider}:{model}", tools=[get_weather], model_settings=settings)
        return EVENT_LOOP.run(agent.run(QUESTION, event_stream_handler=take_events if stream else None)).output

    return run


CLIENTS: dict[str, Callable[..., str]] = {
    "openai": openai_responses,
    "anthropic": anthropic_messages,
    "openai-agents": openai_agents,
    "pydantic-ai": pydantic_ai_agent("openai"),
    "pydantic-ai-anthropic": pydantic_ai_agent("anthropic"),
}


def check(name: str, model: str, *, stream: bool) -> bool:
    """Runs one client's loop, and prints how it went."""
    try:
        outcome = CLIENTS[name](model, stream=stream)
        has_passed = DEGREES in outcome
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
        has_passed = False
    print(f"{'pass' if has_passed else 'FAIL'}  {name:22} {'streamed' if stream else 'whole':9} {outcome!r:.300}")
    return has_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--clients", nargs="+", choices=list(CLIENTS), default=list(CLIENTS))
    arguments, server_flags = parser.parse_known_args()

    with start_server(arguments.model, server_flags) as server, EVENT_LOOP:
        address = str(server.http.base_url).rstrip("/")
        os.environ["OPENAI_BASE_URL"] = f"{address}/v1"
        os.environ["ANTHROPIC_BASE_URL"] = address
        os.environ["OPENAI_API_KEY"] = os.environ["ANTHROPIC_API_KEY"] = server.client.api_key
        model = server.client.models.list().data[0].id.rpartition("/")[2]  # openai-agents takes the rest for a provider
        results = [check(name, model, stream=stream) for name in arguments.clients for stream in (False, True)]
    if not all(results):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
