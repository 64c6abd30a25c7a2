"""Every field of the chat, Responses and tokenize routes is obeyed, is refused by name, or cannot change a result.

The fields are those that the bodies declare, those of `SamplingParams`, and those of the `openai` package's types.
"""

import dataclasses
import json
import typing

import pytest
from openai.types import chat as chat_types
from openai.types import responses as response_types
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params

from autodeploy import LLM, SamplingParams
from autodeploy.serve.chat_protocol import ChatRequest, TokenizeRequest
from autodeploy.serve.protocol import DetokenizeRequest
from autodeploy.serve.responses.request import ResponseRequest
from tests.support import server, tiny

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for document in documents or [] %}{{ document.text }};{% endfor %}"
    "{{ reasoning_effort }}{{ verbosity }}{{ mood }}"
    "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}{{ '>' if add_generation_prompt }}"
)
SETTINGS = {"chat_template": TEMPLATE, "tool_parser": "hermes"}
HI = [{"role": "user", "content": "Hi"}]
PROMPT = "[user:Hi]>"
SAMPLED = {"temperature": 1, "seed": 1, "logit_bias": {tiny.EOS: -100}}
BODIES = {
    CHAT: {"messages": HI, "max_tokens": 12, **SAMPLED},
    RESPONSES: {"input": HI, "max_output_tokens": 12, **SAMPLED},
    "/tokenize": {"messages": HI},
    "/detokenize": {"tokens": [tiny.BOS, 64]},
}
LOOK = {"type": "function", "function": {"name": "look"}}
FLAT_LOOK = {"type": "function", "name": "look"}
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
BEGUN = [*HI, {"role": "assistant", "content": "So"}]

# A value for each field, and the prompt that it must give.
SHAPES_THE_PROMPT = {
    "documents": ({"documents": [{"text": "D"}]}, f"D;{PROMPT}"),
    "add_generation_prompt": ({"add_generation_prompt": False}, "[user:Hi]"),
    "continue_final_message": ({"continue_final_message": True}, "[user:Hi"),
    "chat_template": ({"chat_template": "{{ messages[0].content }}!"}, "Hi!"),
    "chat_template_kwargs": ({"chat_template_kwargs": {"mood": "glad"}}, f"glad{PROMPT}"),
    "add_special_tokens": ({"add_special_tokens": True}, f"<s>{PROMPT}"),
    "truncate_prompt_tokens": ({"truncate_prompt_tokens": 4}, "Hi]>"),
}
SHAPES_A_CHAT = SHAPES_THE_PROMPT | {
    "messages": ({"messages": BEGUN}, "[user:Hi][assistant:So]>"),
    "tools": ({"tools": [LOOK]}, f"look;{PROMPT}"),
    "tool_choice": ({"tools": [LOOK], "tool_choice": "none"}, PROMPT),
    "reasoning_effort": ({"reasoning_effort": "low"}, f"low{PROMPT}"),
    "verbosity": ({"verbosity": "low"}, f"low{PROMPT}"),
}
PROMPT_CASES = {
    CHAT: SHAPES_A_CHAT | {"prompt_token_ids": ({"prompt_token_ids": [64, 65]}, "ab")},
    RESPONSES: SHAPES_THE_PROMPT
    | {
        "input": ({"input": "Oh"}, "[user:Oh]>"),
        "instructions": ({"instructions": "Do"}, f"[system:Do]{PROMPT}"),
        "tools": ({"tools": [FLAT_LOOK]}, f"look;{PROMPT}"),
        "tool_choice": ({"tools": [FLAT_LOOK], "tool_choice": "none"}, PROMPT),
        "reasoning": ({"reasoning": {"effort": "low"}}, f"low{PROMPT}"),
    },
    "/tokenize": SHAPES_A_CHAT | {"prompt": ({"messages": None, "prompt": "Oh"}, "<s>Oh")},
    "/detokenize": {},
}
# A value for each field, and the other fields that it needs. The text must change, and be that of the Python API.
SAMPLING_CASES = {
    "temperature": (0.2, {}),
    "top_k": (2, {}),
    "top_p": (0.2, {}),
    "min_p": (0.8, {}),
    "seed": (2, {}),
    "repetition_penalty": (9, {}),
    "presence_penalty": (-9, {"prompt_ignore_length": 99}),
    "frequency_penalty": (-9, {"prompt_ignore_length": 99}),
    "prompt_ignore_length": (0, {"presence_penalty": -9}),
}
# With the model saying "a<turn>b" and then its end token: a value for each field, and the text that it must give.
ENDING_CASES = {
    "stop": ({"stop": "b"}, "a"),
    "stop_token_ids": ({"stop_token_ids": [65]}, "a"),
    "include_stop_str_in_output": ({"stop": "a", "include_stop_str_in_output": True}, "a"),
    "min_tokens": ({"stop": ["a", "b"], "min_tokens": 1}, "a"),
    "ignore_eos": ({"ignore_eos": True}, "ab!!!!!!!!"),
    "skip_special_tokens": ({"skip_special_tokens": False}, "a<turn>b"),
}
NO_BEAMS = {"use_beam_search": True, "length_penalty": 2, "early_stopping": 2, "top_p_min": 0.5}
# Declared fields whose only accepted value is the default. Those in a body's table `unsupported` are walked too.
REFUSED = {
    CHAT: NO_BEAMS | {"modalities": ["audio"]},
    RESPONSES: NO_BEAMS | {"modalities": ["audio"], "truncation": "auto", "include": ["message.output_text.logprobs"]},
    "/tokenize": {},
    "/detokenize": {},
}
# They are about billing, routing and caching, or about what the server does not have. Without LoRA, so is `model`.
ANYWHERE = {"model", "user", "metadata", "service_tier", "safety_identifier", "request_id", "session_id", "priority"}
IN_GENERATION = ANYWHERE | {"prediction", "stream_interval", "pad_id", "conversation_params", "guided_decoding_backend"}
IN_GENERATION |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
HINTS = {
    CHAT: IN_GENERATION | {"store"},
    RESPONSES: IN_GENERATION | {"stream_options", "max_tool_calls", "storage_routing"},
    "/tokenize": ANYWHERE,
    "/detokenize": ANYWHERE,
}
CHECKS = {path: {} for path in BODIES}


def checks(field, *paths):
    """Registers a function as the case of a field."""

    def register(function):
        for path in paths:
            CHECKS[path][field] = function
        return function

    return register


@pytest.fixture(scope="module")
def llm(checkpoint):
    with LLM(checkpoint, num_threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def served(llm):
    with server.thread(llm, **SETTINGS, allow_request_chat_template=True) as served:
        yield served


@pytest.fixture(scope="module")
def ignoring(llm):
    with server.thread(llm, **SETTINGS, ignore_unsupported_fields=True) as served:
        yield served


class Route:
    """Sends a route its usual body, with changes."""

    def __init__(self, served, llm, path):
        self.served = served
        self.llm = llm
        self.path = path
        self.submitted = []

    def post(self, status=200, **changes):
        return self.served.post(self.path, status, **BODIES[self.path] | changes)

    def text(self, **changes):
        reply = self.post(**changes)
        if self.path == CHAT:
            return reply["choices"][0]["message"]["content"]
        if self.path == RESPONSES:
            return reply["output"][0]["content"][0]["text"]
        return reply

    def prompt(self, **changes):
        reply = self.post(**changes)
        return self.llm.tokenizer.decode(reply.get("tokens") or self.submitted[-1][1].prompt_token_ids)

    def in_python(self, **fields):
        bias = [-100 * (token == tiny.EOS) for token in range(tiny.VOCAB)]
        params = {"max_tokens": 12, "temperature": 1, "seed": 1, "embedding_bias": bias, "prompt_ignore_length": 99}
        tokens = self.llm.tokenizer.encode(PROMPT, add_special_tokens=False)
        return tiny.generate(self.llm, tokens, **params | fields).outputs


@pytest.fixture
def route(served, llm, path, monkeypatch):
    route = Route(served, llm, path)
    generate_async = LLM.generate_async

    def watched(self, prompt, params, *arguments, **options):
        result = generate_async(self, prompt, params, *arguments, **options)
        route.submitted.append((params, result))
        return result

    monkeypatch.setattr(LLM, "generate_async", watched)
    return route


@checks("max_tokens", CHAT)
def _(route):
    assert route.post(max_tokens=3)["usage"]["completion_tokens"] == 3


@checks("max_completion_tokens", CHAT)
def _(route):
    assert route.post(max_completion_tokens=3)["usage"]["completion_tokens"] == 3


@checks("max_output_tokens", RESPONSES)
def _(route):
    assert route.post(max_output_tokens=3)["usage"]["output_tokens"] == 3


@checks("n", CHAT)
def _(route):
    texts = [choice["message"]["content"] for choice in route.post(n=2)["choices"]]
    assert texts == [output.text for output in route.in_python(n=2)]


@checks("best_of", CHAT)
def _(route):
    assert route.text(best_of=8) == route.in_python(best_of=8)[0].text != route.text()


@checks("logit_bias", CHAT, RESPONSES)
def _(route):
    assert route.text(logit_bias={64: 100}) == "a" * 12


@checks("spaces_between_special_tokens", CHAT, RESPONSES)
def _(route):
    """Only a tokenizer that is written in Python reads it, so this follows it as far as the engine."""
    route.post(spaces_between_special_tokens=False)
    assert route.submitted[-1][0].spaces_between_special_tokens is False


@checks("cache_salt", CHAT, RESPONSES)
def _(route):
    for salt in ("a", "a", "b"):
        route.post(cache_salt=route.path + salt, chat_template_kwargs={"mood": "x" * 100})
    assert [result.cached_tokens > 0 for _, result in route.submitted] == [False, True, False]


@checks("stream", CHAT, RESPONSES)
def _(route):
    reply = route.served.http.post(route.path, json=BODIES[route.path] | {"stream": True})
    assert reply.headers["content-type"].startswith("text/event-stream")


@checks("stream_options", CHAT)
def _(route):
    for includes_usage in (False, True):
        chunks = route.served.stream(CHAT, **BODIES[CHAT], stream_options={"include_usage": includes_usage})
        assert ("usage" in chunks[-1]) == includes_usage


@checks("echo", CHAT)
def _(route):
    assert route.text(messages=BEGUN, echo=True) == "So" + route.text(messages=BEGUN)


@checks("response_format", CHAT)
def _(route):
    assert route.text(response_format={"type": "regex", "regex": "yes"}) == "yes"


@checks("text", RESPONSES)
def _(route):
    assert json.loads(route.text(text={"format": {"type": "json_schema", "schema": {"const": 7}}})) == 7
    assert route.prompt(text={"verbosity": "low"}) == f"low{PROMPT}"


@checks("include_reasoning", CHAT, RESPONSES)
def _(route):
    with server.thread(route.llm, **SETTINGS, reasoning_parser="qwen3") as served:
        route = Route(served, route.llm, route.path)
        limit = {"max_tokens" if route.path == CHAT else "max_output_tokens": 50}
        for includes in (True, False):
            with server.saying(route.llm, "<think>Hm?</think>So."):
                reply = json.dumps(route.post(include_reasoning=includes, **limit))
            assert ("Hm?" in reply, "So." in reply) == (includes, True)


@checks("parallel_tool_calls", CHAT, RESPONSES)
def _(route):
    tools = [LOOK if route.path == CHAT else FLAT_LOOK]
    limit = {"max_tokens" if route.path == CHAT else "max_output_tokens": 200}
    for is_parallel in (True, False):
        with server.saying(route.llm, CALL + CALL):
            reply = route.post(tools=tools, parallel_tool_calls=is_parallel, **limit)
        calls = reply.get("output") or reply["choices"][0]["message"]["tool_calls"]
        assert len(calls) == 1 + is_parallel


@checks("return_token_ids", CHAT)
def _(route):
    reply = route.post(return_token_ids=True)
    assert route.llm.tokenizer.decode(reply["prompt_token_ids"]) == PROMPT
    assert reply["choices"][0]["token_ids"] == route.in_python()[0].token_ids


@checks("logprobs", CHAT)
def _(route):
    entries = route.post(logprobs=True)["choices"][0]["logprobs"]["content"]
    assert [entry["logprob"] for entry in entries] == tiny.chosen_logprobs(route.in_python(logprobs=0)[0])


@checks("top_logprobs", CHAT)
def _(route):
    entries = route.post(logprobs=True, top_logprobs=2)["choices"][0]["logprobs"]["content"]
    assert {len(entry["top_logprobs"]) for entry in entries} == {2}


@checks("logprobs_mode", CHAT)
def _(route):
    for mode in ("raw_logprobs", "processed_logprobs"):
        entries = route.post(logprobs=True, logprobs_mode=mode, top_k=2)["choices"][0]["logprobs"]["content"]
        (output,) = route.in_python(logprobs=0, logprobs_mode=mode.removesuffix("_logprobs"), top_k=2)
        assert [entry["logprob"] for entry in entries] == tiny.chosen_logprobs(output)


@checks("prompt_logprobs", CHAT)
def _(route):
    tokens = route.llm.tokenizer.encode(PROMPT, add_special_tokens=False)
    expected = tiny.logits_of(tiny.reference(route.llm.args.model), tokens).log_softmax(-1)
    first, *steps = route.post(prompt_logprobs=0)["prompt_logprobs"]
    assert first is None
    for step, token, row in zip(steps, tokens[1:], expected[:-1], strict=True):
        entry = {"logprob": pytest.approx(row[token].item(), abs=1e-4), "rank": (row >= row[token]).sum().item()}
        assert step == {str(token): entry | {"decoded_token": route.llm.tokenizer.decode(token)}}
    assert {len(step) for step in route.post(prompt_logprobs=2)["prompt_logprobs"][1:]} <= {2, 3}
    assert "prompt_logprobs" in route.post(400, prompt_logprobs=0, stream=True)["message"]


@checks("store", RESPONSES)
def _(route):
    for stores, status in ((True, 200), (False, 404)):
        assert route.served.http.get(f"{RESPONSES}/{route.post(store=stores)['id']}").status_code == status


@checks("previous_response_id", RESPONSES)
def _(route):
    first = route.post(logit_bias={64: 100}, max_output_tokens=1)
    assert route.prompt(previous_response_id=first["id"]) == f"[user:Hi][assistant:a]{PROMPT}"


@checks("return_token_strs", "/tokenize")
def _(route):
    assert route.post(return_token_strs=True)["token_strs"] == list(PROMPT)


@checks("tokens", "/detokenize")
def _(route):
    assert route.post(tokens=[64, 65]) == {"prompt": "ab"}


@checks("structured_outputs", CHAT, RESPONSES)
@checks("guided_json", CHAT, RESPONSES)
@checks("guided_regex", CHAT, RESPONSES)
@checks("guided_choice", CHAT, RESPONSES)
@checks("guided_grammar", CHAT, RESPONSES)
def _(route):
    fields = {"guided_json": {"const": 7}, "guided_regex": "7", "guided_choice": ["7"], "guided_grammar": 'start: "7"'}
    for name, value in (fields | {"structured_outputs": {"regex": "7"}}).items():
        assert route.text(**{name: value}) == "7"


@checks("allowed_token_ids", CHAT, RESPONSES)
@checks("bad_words", CHAT, RESPONSES)
def _(route):
    assert set(route.text(allowed_token_ids=[64, 65, 66], bad_words=["a", "c"])) == {"b"}


@checks("return_tokens_as_token_ids", CHAT)
def _(route):
    (choice,) = route.post(logprobs=True, allowed_token_ids=[64], return_tokens_as_token_ids=True)["choices"]
    assert choice["logprobs"]["content"][0]["token"] == "token_id:64"


@checks("skip_special_tokens", "/detokenize")
def _(route):
    assert [route.post(skip_special_tokens=skips)["prompt"] for skips in (False, True)] == ["<s>a", "a"]


MODELS = {CHAT: ChatRequest, RESPONSES: ResponseRequest, "/tokenize": TokenizeRequest, "/detokenize": DetokenizeRequest}
OF_OPENAI = {
    CHAT: completion_create_params.CompletionCreateParamsStreaming,
    RESPONSES: response_create_params.ResponseCreateParamsStreaming,
}


def all_fields(path):
    model = MODELS[path]
    names = {*model.model_fields, *model.unsupported, *model.hints}
    if path in OF_OPENAI:
        names |= {*OF_OPENAI[path].__annotations__, *ChatRequest.model_fields}
        names |= {field.name for field in dataclasses.fields(SamplingParams)}
    return names


def obeyed_fields(path):
    names = {*PROMPT_CASES[path], *CHECKS[path]}
    if path in OF_OPENAI:
        names |= {*SAMPLING_CASES, *ENDING_CASES}
    return names


@checks("mm_processor_kwargs", CHAT, RESPONSES, "/tokenize")
def check_mm_processor_kwargs(route):
    """test_image_options.py has a model that takes them."""
    assert "no image processor" in route.post(400, mm_processor_kwargs={"max_pixels": 1})["message"]


@pytest.mark.parametrize("path", BODIES)
def test_every_field_has_a_case(path):
    refused = {*REFUSED[path], *MODELS[path].unsupported}
    assert all_fields(path) == obeyed_fields(path) | refused | HINTS[path]


@pytest.mark.parametrize("path", BODIES)
def test_fields_that_shape_the_prompt(route, path):
    for name, (changes, prompt) in PROMPT_CASES[path].items():
        assert (name in changes, route.prompt(**changes)) == (True, prompt), name


@pytest.mark.parametrize("path", OF_OPENAI)
def test_fields_that_change_the_sampling(route):
    for name, (value, others) in SAMPLING_CASES.items():
        fields = others | {name: value}
        assert route.text(**fields) == route.in_python(**fields)[0].text != route.text(**others), name


@pytest.mark.parametrize("path", OF_OPENAI)
def test_fields_that_end_the_text(route, llm):
    with server.saying(llm, "a<turn>b"):
        for name, (changes, text) in ENDING_CASES.items():
            assert route.text(**changes) == text != route.text(**changes | {name: None}), name


@pytest.mark.parametrize(("path", "field"), [(path, field) for path in CHECKS for field in CHECKS[path]])
def test_fields_with_a_check_of_their_own(route, path, field):
    CHECKS[path][field](route)


@pytest.mark.parametrize("path", BODIES)
def test_fields_that_are_refused(route, path):
    for name, value in (dict.fromkeys(MODELS[path].unsupported, "some") | REFUSED[path]).items():
        assert name in route.post(400, **{name: value})["message"]


@pytest.mark.parametrize("path", BODIES)
def test_hints_and_neutral_values_change_nothing(route, path):
    fields = dict.fromkeys(HINTS[path], "some") | {"metadata": {"a": "b"}}
    fields |= {name: field.neutral[-1] for name, field in MODELS[path].unsupported.items() if field.neutral}
    assert route.text(**fields) == route.text()


IGNORED_INSIDE = {
    CHAT: {
        "messages": [HI[0] | {"audio": {"id": "a"}}],
        "response_format": {"type": "text", "regex": "a"},
    },
    RESPONSES: {"reasoning": {"summary": "detailed"}, "prompt_cache_options": {"prewarm": True}},
    "/tokenize": {},
}


@pytest.mark.parametrize("path", IGNORED_INSIDE)
def test_an_option_ignores_the_fields_that_are_refused(route, ignoring, path, caplog, monkeypatch):
    monkeypatch.setattr("autodeploy.serve.fields._warnings", set())
    changes = dict.fromkeys(MODELS[path].unsupported, "some") | IGNORED_INSIDE[path]
    assert "--ignore_unsupported_fields" in route.post(400, **changes)["message"]
    assert Route(ignoring, route.llm, path).text(**changes) == route.text()
    assert "lora_request" in caplog.text


@pytest.mark.parametrize("path", [RESPONSES])
def test_the_hints_of_agents_are_taken(route):
    hints = {
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "store": False,
        "tools": [FLAT_LOOK | {"strict": False, "defer_loading": False}],
        "tool_choice": "auto",
    }
    assert route.prompt(**hints) == f"look;lowlow{PROMPT}"


@pytest.mark.parametrize("path", ["/tokenize"])
def test_a_chats_fields_are_refused_beside_a_text(route):
    for changes in ({"tools": [LOOK]}, {"chat_template_kwargs": {"a": 1}}, {"documents": [{"text": "D"}]}):
        assert next(iter(changes)) in route.post(400, messages=None, prompt="Hi", **changes)["message"]


def tags(union):
    """The values that "type" has in the members of one of the `openai` package's unions."""
    found = set()
    for member in typing.get_args(union):
        if not isinstance(member, type):  # A literal, such as "auto".
            continue
        pending = [typing.get_type_hints(member).get("type")]
        while pending:
            value = pending.pop()
            if isinstance(value, str):
                found.add(value)
            pending += typing.get_args(value)
    return found


def in_a_message(key):
    return lambda part: {key: [{"role": "user", "content": [part]}]}


# Each union of objects: where one goes in a body, and the types that work. Other tests show what those do.
UNIONS = [
    (CHAT, chat_types.ChatCompletionContentPartParam, in_a_message("messages"), {"text", "image_url"}),
    (CHAT, chat_types.ChatCompletionToolUnionParam, lambda tool: {"tools": [tool]}, {"function", "custom"}),
    (
        CHAT,
        chat_types.ChatCompletionToolChoiceOptionParam,
        lambda choice: {"tool_choice": choice},
        {"function", "custom", "allowed_tools"},
    ),
    (RESPONSES, response_types.ResponseInputContentParam, in_a_message("input"), {"input_text", "input_image"}),
    (RESPONSES, response_types.ToolParam, lambda tool: {"tools": [tool]}, {"function", "custom"}),
    (
        RESPONSES,
        response_create_params.ToolChoice,
        lambda choice: {"tool_choice": choice},
        {"function", "custom", "allowed_tools"},
    ),
    (
        RESPONSES,
        response_types.ResponseInputItemParam,
        lambda item: {"input": [item]},
        {"message", "reasoning", "item_reference"}
        | {"function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"},
    ),
]


@pytest.mark.parametrize(("path", "union", "place", "supported"), UNIONS, ids=range(len(UNIONS)))
def test_other_types_of_parts_tools_and_items_are_refused_by_name(route, union, place, supported):
    assert supported <= tags(union)
    for tag in tags(union) - supported:
        assert tag in route.post(400, **place({"type": tag}))["message"]


LARK = {"syntax": "lark", "definition": 'start: "a"'}


@pytest.mark.parametrize(
    ("path", "changes", "named"),
    [
        (CHAT, {"messages": [{"role": "assistant", "content": "", "audio": {"id": "a"}}]}, "audio"),
        (CHAT, {"messages": [{"role": "assistant", "content": "", "function_call": {"name": "a"}}]}, "function_call"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"type": "custom"}]}]}, "custom"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "a", "format": {"type": "grammar"}}}]}, "grammar"),
        (CHAT, {"tools": [{"type": "custom", "function": {"name": "a"}}]}, "custom"),
        (CHAT, {"messages": None, "prompt_token_ids": [1], "documents": [{"text": "D"}]}, "documents"),
        (RESPONSES, {"tools": [{"type": "custom", "name": "a", "format": {"type": "grammar", **LARK}}]}, "lark"),
        (RESPONSES, {"tools": [FLAT_LOOK | {"defer_loading": True}]}, "defer_loading"),
        (RESPONSES, {"tools": [FLAT_LOOK | {"async": True}]}, "async"),
        (RESPONSES, {"tools": [FLAT_LOOK | {"allowed_callers": ["programmatic"]}]}, "allowed_callers"),
        (RESPONSES, {"prompt_cache_options": {"prewarm": True}}, "prewarm"),
        (RESPONSES, {"reasoning": {"context": "all_turns"}}, "context"),
        (RESPONSES, {"prompt_logprobs": 0}, "prompt_logprobs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inner_fields_that_cannot_be_obeyed_are_refused_by_name(route, changes, named):
    assert named in route.post(400, **changes)["message"]
