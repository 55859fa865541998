"""The official client, unchanged, through `draftgate openai` to a real Triton with SmolLM2."""

import json
import re
import subprocess
import sys
from typing import Annotated, Literal

import numpy as np
import openai
import pytest
import torch
from pydantic import BaseModel, Field
from transformers import AutoTokenizer

from draftgate import Client
from draftgate.serving.launcher import Address
from tests.support import tiny
from tests.support.triton import serving, text_of

pytestmark = pytest.mark.hub

MODEL = "smol"
ASK = [{"role": "user", "content": "Ada, 36, lives in Oslo. Give her city and her age."}]


class Person(BaseModel):
    city: Literal["Oslo", "Lima"]
    age: Annotated[int, Field(ge=0, le=120)]


@pytest.fixture(scope="module")
def triton(smol):
    with serving(draft="none", target=smol[0], max_model_len=1024, device="cpu") as server:
        yield server


@pytest.fixture(scope="module")
def client(triton):
    port = Address.on_free_ports().http_port
    flags = [f"--url=127.0.0.1:{triton.address.grpc_port}", f"--port={port}"]
    command = [sys.executable, "-m", "draftgate", "openai", *flags, f"--served-model-name={MODEL}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as front:
        try:
            url = re.search(r"http://\S+/v1", front.stdout.readline())[0]
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as made:
                yield made
        finally:
            front.terminate()
    assert front.returncode == 0


def test_parse_and_its_streaming_helper(client):
    assert [each.id for each in client.models.list()] == [MODEL]
    request = {"model": MODEL, "messages": ASK, "response_format": Person, "temperature": 0}
    person = client.chat.completions.parse(**request).choices[0].message.parsed
    assert person.city == "Oslo"
    with client.chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == person


def test_n_forced_calls_whole_and_streamed(client):
    request = {"model": MODEL, "messages": ASK, "n": 2, "temperature": 1, "seed": 5}
    request |= {"tools": [openai.pydantic_function_tool(Person)]}
    request |= {"tool_choice": {"type": "function", "function": {"name": "Person"}}}
    request |= {"extra_body": {"num_draft_tokens": 3}}
    whole = client.chat.completions.parse(**request)
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for reply in (whole, streamed):
        assert [(each.index, each.finish_reason) for each in reply.choices] == [
            (0, "tool_calls"),
            (1, "tool_calls"),
        ]
        for choice in reply.choices:
            (call,) = choice.message.tool_calls
            assert isinstance(call.function.parsed_arguments, Person)


def test_responses_with_text_a_format_and_a_tool_loop(client):
    request = {"model": MODEL, "input": ASK[0]["content"], "temperature": 0}
    chat = client.chat.completions.create(model=MODEL, messages=ASK, max_tokens=5, temperature=0)
    cut = client.responses.create(**request, max_output_tokens=5)
    assert (cut.output_text, cut.status) == (chat.choices[0].message.content, "incomplete")
    assert cut.usage.total_tokens == chat.usage.total_tokens

    parsed = client.responses.parse(**request, text_format=Person)
    with client.responses.stream(**request, text_format=Person) as stream:
        deltas = [each.delta for each in stream if each.type == "response.output_text.delta"]
        assert stream.get_final_response().output_parsed == parsed.output_parsed
    assert "".join(deltas) == parsed.output_text

    tools = [openai.pydantic_function_tool(Person)]
    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    with client.responses.stream(**request, **forced) as stream:
        (call,) = stream.get_final_response().output
    assert isinstance(call.parsed_arguments, Person)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Saved."}
    after = client.responses.create(model=MODEL, input=[*ASK, call, result], max_output_tokens=3)
    assert after.usage.input_tokens > cut.usage.input_tokens + 20


@pytest.mark.parametrize("max_tokens", [1, 0])
def test_echoed_log_probabilities_of_a_list_of_prompts_are_transformers(client, smol, max_tokens):
    prompts = [
        "Snow is cold",
        "The first thing that a visitor to Oslo sees in winter is the snow, and",
    ]
    tokenizer, model = AutoTokenizer.from_pretrained(smol[0]), tiny.reference_model(smol[0])
    reply = client.completions.create(
        model=MODEL, prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        ids, found = tokenizer.encode(prompt), choice.logprobs
        rows = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        expected = [float(row[token]) for row, token in zip(rows, ids[1:], strict=False)]
        expected += [float(rows[-1].max())] * max_tokens
        assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
        assert found.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
        best = [max(each.values()) for each in found.top_logprobs[1 : len(ids)]]
        assert best == pytest.approx(rows[:-1].max(-1).values, abs=1e-3)
        assert "".join(found.tokens) == choice.text


def test_an_emojis_bytes_join_to_the_text_and_offsets_index_it(client):
    text = "Hi 🦒 and 🧊 there"
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": text}
    guide["temperature"] = 0
    (chat,) = client.chat.completions.create(
        model=MODEL, messages=ASK, logprobs=True, top_logprobs=2, extra_body=guide
    ).choices
    assert chat.message.content == text
    assert bytes(byte for each in chat.logprobs.content for byte in each.bytes).decode() == text
    assert {len(each.top_logprobs) for each in chat.logprobs.content} == {2}
    (plain,) = client.completions.create(
        model=MODEL, prompt="A 🦒:", echo=True, logprobs=0, max_tokens=20, extra_body=guide
    ).choices
    offsets = dict(zip(plain.logprobs.tokens, plain.logprobs.text_offset, strict=True))
    for token in (":", "Hi", " and", " there"):
        assert offsets[token] == plain.text.index(token)


@pytest.mark.parametrize("stream", [False, True])
def test_an_unsupported_schema_is_a_400_that_names_the_keyword(client, stream):
    schema = {"name": "set", "schema": {"type": "array", "uniqueItems": True}}
    form = {"type": "json_schema", "json_schema": schema}
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as error:
        client.chat.completions.create(
            model=MODEL, messages=ASK, response_format=form, stream=stream
        )
    assert error.value.param == "response_format"


def test_tritons_own_inputs(triton):
    request = {"text_input": "Her age:", "guided_decoding_guide_type": "regex"}
    request |= {"guided_decoding_guide": r" [2-9]\d"}
    text = triton.generate(request)["text_output"]
    assert re.fullmatch(r" [2-9]\d", text)
    with triton.grpc() as stream:
        stream.send(request | {"bad_words": np.array([[text[1]]], object)})
        assert text[1] not in text_of(stream.until_finished())

    guide = {"guided_decoding_guide": Person.model_json_schema(), "num_return_sequences": 2}
    answers = Client(triton.url).generate_all(
        ASK, guided_decoding_guide_type="json_schema", logit_bias={0: -1}, **guide
    )
    assert [json.loads(each.text)["city"] for each in answers] == ["Oslo"] * 2
