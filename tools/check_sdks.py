#!/usr/bin/env python3
"""Drives a server on a small test model with the official openai and anthropic SDKs.

    pip install openai==3.76.1 anthropic==2.25.0
    check_sdks.py VARVE

The model's weights are random, so a thinking budget and a grammar decide what it says. Each API is taken
through an agent's turn: reasoning and a forced call, streamed; then that answer and a result are sent back.
"""

import argparse
import json
from typing import Any

import anthropic
import openai
import pydantic
from serving import KEY, expect, serve_test_model

Json = dict[str, Any]

ARGUMENTS = {"code": "007", "count": 7}
SCHEMA: Json = {
    "type": "object",
    "properties": {name: {"const": value} for name, value in ARGUMENTS.items()},
    "required": list(ARGUMENTS),
    "additionalProperties": False,
}
QUESTION: Json = {"role": "user", "content": "Count the layers. " * 20}
TOO_LONG: Any = [{"role": "user", "content": "7 " * 5000}]
EXTRAS = {"temperature": 0, "reasoning_budget_tokens": 12}


def validate(value: pydantic.BaseModel) -> None:
    """The SDKs parse leniently; this holds a value to its declared type."""
    type(value).model_validate(value.model_dump(by_alias=True, exclude_unset=True, warnings=False))


def check_chat(client: openai.OpenAI) -> None:
    request: Json = {
        "model": "any",
        "tools": [{"type": "function", "function": {"name": "count", "parameters": SCHEMA, "strict": True}}],
        "parallel_tool_calls": False,
        "extra_body": EXTRAS,
    }
    messages: Any = [QUESTION]
    with client.chat.completions.stream(messages=messages, tool_choice="required", **request) as stream:
        for event in stream:
            if event.type == "chunk":
                validate(event.chunk)
        streamed = stream.get_final_completion().choices[0]
    plain: Any = client.chat.completions.create(messages=messages, tool_choice="required", **request)
    validate(plain)
    answers: list[Json] = [choice.message.to_dict() for choice in (streamed, plain.choices[0])]
    expect("chat: finish reason", streamed.finish_reason, "tool_calls")
    expect("chat: reasoning", answers[0]["reasoning_content"], answers[1]["reasoning_content"])
    calls = [answer["tool_calls"][0] for answer in answers]
    expect("chat: arguments", [json.loads(call["function"]["arguments"]) for call in calls], [ARGUMENTS] * 2)

    messages += [answers[1], {"role": "tool", "tool_call_id": calls[1]["id"], "content": "Seven."}]
    shape: Any = {"type": "json_schema", "json_schema": {"name": "tally", "schema": SCHEMA}}
    reply: Any = client.chat.completions.create(messages=messages, tool_choice="none", response_format=shape, **request)
    expect("chat: schema", json.loads(reply.choices[0].message.content), ARGUMENTS)
    expect("chat: cache", reply.usage.prompt_tokens_details.cached_tokens > plain.usage.prompt_tokens / 2, True)


def check_responses(client: openai.OpenAI) -> None:
    tools: Any = [{"type": "function", "name": "count", "parameters": SCHEMA, "strict": True}]
    request: Json = {"model": "any", "tools": tools, "parallel_tool_calls": False, "extra_body": EXTRAS}
    history: Any = [QUESTION]
    summary: Any = {"summary": "auto"}
    for reasoning in (None, summary):
        with client.responses.stream(input=history, tool_choice="required", reasoning=reasoning, **request) as stream:
            output: Any = stream.get_final_response().output
        expect("responses: items", [item.type for item in output], ["reasoning", "function_call"])
    expect("responses: arguments", json.loads(output[1].arguments), ARGUMENTS)

    history += [*output, {"type": "function_call_output", "call_id": output[1].call_id, "output": "Seven."}]
    events: Any = list(client.responses.create(input=history, max_output_tokens=2, stream=True, **request))
    for event in events:
        validate(event)
    expect("responses: a cut reply", events[-1].type, "response.incomplete")
    counted = client.responses.input_tokens.count(input=history, tools=tools).input_tokens
    expect("responses: count", counted, events[-1].response.usage.input_tokens)


def check_messages(client: anthropic.Anthropic) -> None:
    request: Json = {
        "model": "any",
        "tools": [{"name": "count", "input_schema": SCHEMA}],
        "thinking": {"type": "enabled", "budget_tokens": 12},
        "extra_body": {"temperature": 0},
    }
    messages: Any = [QUESTION]
    choice: Any = {"type": "tool", "name": "count", "disable_parallel_tool_use": True}
    with client.messages.stream(messages=messages, max_tokens=500, tool_choice=choice, **request) as stream:
        content: Any = stream.get_final_message().content
    expect("messages: blocks", [block.type for block in content], ["thinking", "tool_use"])
    expect("messages: input", content[1].input, ARGUMENTS)

    result = {"type": "tool_result", "tool_use_id": content[1].id, "content": "Seven."}
    messages += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    reply: Any = client.messages.create(messages=messages, max_tokens=2, **request)
    validate(reply)
    expect("messages: a cut reply", reply.stop_reason, "max_tokens")
    counted = client.messages.count_tokens(messages=messages, **request).input_tokens
    expect("messages: count", counted, reply.usage.input_tokens + reply.usage.cache_read_input_tokens)


def check_errors(first: openai.OpenAI, second: anthropic.Anthropic) -> None:
    attempts: list[tuple[str, Any]] = [
        ("context_length_exceeded", lambda: first.chat.completions.create(model="any", messages=TOO_LONG)),
        ("prompt is too long", lambda: second.messages.create(model="any", max_tokens=1, messages=TOO_LONG)),
        ("invalid_api_key", first.with_options(api_key="wrong").models.list),
        ("authentication_error", second.with_options(api_key="wrong").models.list),
    ]
    for words, attempt in attempts:
        refusal = ""
        try:
            attempt()
        except (openai.APIStatusError, anthropic.APIStatusError) as error:
            refusal = error.response.text
        expect(f"errors: {words}", words in refusal, True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("varve", help="the binary")
    with serve_test_model(parser.parse_args().varve) as server:
        url = f"http://127.0.0.1:{server.port}"
        direct = openai.DefaultHttpxClient(trust_env=False), anthropic.DefaultHttpxClient(trust_env=False)
        first = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, http_client=direct[0])
        second = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, http_client=direct[1])
        expect("models", first.models.list().data[0].id, second.models.list().data[0].id)
        check_chat(first)
        check_responses(first)
        check_messages(second)
        check_errors(first, second)


if __name__ == "__main__":
    main()
