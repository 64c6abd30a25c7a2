"""The soak's mix of requests. No two good ones are the same, so a cache that never forgets shows as growth."""

import json
import random
from dataclasses import dataclass, replace

ADAPTERS = ("red", "green", "blue", "grey")
MAX_SEQ_LEN = 256
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
EMBEDDINGS = "/v1/embeddings"
RESPONSES = "/v1/responses"
_WORDS = ("the", "sea", "moon", "of", "café", "rises", "over", "twelve", "old", "ships", "日本", "and", "why?", "🙂")
_OPENINGS = (
    "",
    "You are a lighthouse keeper who answers in few words. ",
    "Here is a long and true tale of the sea. " * 2,
)
_MILLION_MESSAGES = json.dumps({"messages": [{"role": "user", "content": ""}] * 10**6}, separators=",:").encode()
_MANY_STOP_IDS = json.dumps({"prompt": ["a"] * 100, "stop_token_ids": [7] * 200_000}).encode()


@dataclass(frozen=True)
class Request:
    """One request of the mix, with the status that it must get."""

    kind: str
    path: str
    body: dict | bytes
    status: int = 200
    # Its client hangs up: "sending" the body, "waiting" for the reply, or "reading" after the first chunk.
    leaves: str | None = None
    trailer: bytes = b""  # What its client sends after the body.

    def encoded(self):
        return self.body if isinstance(self.body, bytes) else json.dumps(self.body).encode()

    def whole(self):
        """The same, from a client that waits for the answer in one piece."""
        return replace(self, body={key: x for key, x in self.body.items() if key != "stream"}, leaves=None)


def mix(count, seed):
    rng = random.Random(seed)
    return [
        rng.choices([_good, _demanding, _hang_up, _bad, _oversized], [69, 5, 10, 14, 2])[0](rng) for _ in range(count)
    ]


def _text(rng):
    """Of few words, since the tokenizer keeps up to 10,000 that it has seen, which would look like a leak."""
    words = rng.choices(_WORDS, k=rng.randint(1, 12))
    return rng.choice(_OPENINGS) + " ".join([*str(rng.randrange(10**6)), *words])


def _settings(rng):
    sampled = {"temperature": rng.uniform(0.5, 1.5), "seed": rng.randrange(10**9)}
    ways = [{"temperature": 0}, sampled, sampled | {"top_p": 0.9}, sampled | {"top_k": 20, "n": 2}]
    extras = [{}, {}, {"stop": ["e", "th"]}, {"repetition_penalty": 1.3}, {"logit_bias": {rng.randrange(256): 4}}]
    basics = {"max_tokens": rng.randint(1, 24), "stream": rng.random() < 0.5}
    return basics | rng.choice(ways) | rng.choice(extras)


def _grammar(rng):
    number = rng.randrange(1, 10**4)
    schema = {"type": "object", "properties": {f"n{number}": {"type": "integer"}}, "required": [f"n{number}"]}
    return rng.choice(
        [
            {"type": "json_object"},
            {"type": "json_schema", "json_schema": {"name": "own", "schema": schema}},
            {"type": "regex", "regex": f"[a-f]{{2,9}}-{number}"},
            {"type": "ebnf", "ebnf": 'root ::= ("yes" | "no") (" " root)?'},
        ]
    )


def _good(rng, kinds=("text", "ids", "chat", "grammar", "scores", "prompts", "embedding", "response")):
    kind = rng.choice(kinds)
    text = _text(rng)
    settings = _settings(rng)
    messages = [{"role": "user", "content": text}]
    path, body = {
        "text": (COMPLETIONS, settings | {"prompt": text, "logprobs": 1}),
        "ids": (COMPLETIONS, settings | {"prompt": rng.choices(range(256), k=rng.randint(1, 200)), "logprobs": 0}),
        "chat": (CHAT, settings | {"messages": messages, "logprobs": True}),
        "grammar": (CHAT, settings | {"messages": messages, "response_format": _grammar(rng)}),
        "scores": (COMPLETIONS, settings | {"prompt": text, "echo": True, "logprobs": 0}),
        "prompts": (COMPLETIONS, settings | {"prompt": [text, _text(rng)]}),
        "embedding": (EMBEDDINGS, {"input": [text, _text(rng)]}),
        "response": (RESPONSES, {"input": text, "max_output_tokens": 16, "temperature": 0, "store": False}),
    }[kind]
    if rng.random() < 0.3:
        body["model"] = rng.choice(ADAPTERS)
    return Request(kind, path, body)


def _demanding(rng):
    """A valid request that would hold up the others if it ran all at once, or one that could wait behind such."""
    settings = _settings(rng)
    ambiguous = {"type": "ebnf", "ebnf": "root ::= e\ne ::= e e | [a-z ]"}
    bodies = {
        "longest prompt": {"prompt": rng.choices(range(256), k=MAX_SEQ_LEN - 25)},
        "one token": {"prompt": [rng.randrange(256)]},
        "ambiguous grammar": {"prompt": _text(rng), "response_format": ambiguous},
        "scores for 32 answers": {"prompt": _text(rng), "echo": True, "logprobs": 1, "n": 32, "max_tokens": 2}
        | {"temperature": 1, "seed": rng.randrange(10**9)},
    }
    kind = rng.choice(list(bodies))
    return Request(kind, COMPLETIONS, settings | bodies[kind])


def _oversized(rng):
    """A request past a limit. The large bodies are shared, since the mix is built before it is sent."""
    regex = {"type": "regex", "regex": f"((a{{1000}}){{1000}}){{{rng.randrange(1000, 10**4)}}}"}
    return rng.choice(
        [
            Request("enormous regex", COMPLETIONS, {"prompt": _text(rng), "response_format": regex}, 400),
            Request("a million messages", CHAT, _MILLION_MESSAGES, 400),
            Request("too many stop ids", COMPLETIONS, _MANY_STOP_IDS, 400),
        ]
    )


def _hang_up(rng):
    request = _good(rng, ("text", "chat", "grammar", "prompts"))
    leaves = rng.choice(["sending", "waiting", "reading"])
    body = request.body | {"max_tokens": 48, "stream": leaves == "reading" or request.body["stream"]}
    trailer = b"" if leaves == "sending" else rng.choice([b"", b"\r\n"])
    return replace(request, kind=f"hang-up while {leaves}", body=body, leaves=leaves, trailer=trailer)


def _bad(rng):
    good = {"prompt": _text(rng), "max_tokens": 8, "stream": rng.random() < 0.5}
    changes = {
        "id past the vocabulary": {"prompt": [1, 10**7]},
        "negative id": {"prompt": [-1]},
        "id past 64 bits": {"prompt": [2**70]},
        "too long": {"prompt": [7] * MAX_SEQ_LEN},
        "empty": {"prompt": [[]]},
        "one bad prompt of three": {"prompt": [[1] * 90, [2] * 40, [10**7]]},
        "wrong type": {"max_tokens": "many"},
        "out of range": {"top_p": 2},
        "not a number": {"temperature": float("nan")},
        "bias past the vocabulary": {"logit_bias": {10**7: 1}},
        "stop id past the vocabulary": {"stop_token_ids": [10**7]},
        "too many logprobs": {"logprobs": 10**7},
        "too many answers": {"n": 10**6},
        "lone surrogate": {"stop": "\ud800"},
        "broken regex": {"response_format": {"type": "regex", "regex": f"({rng.randrange(10**6)}"}},
        "broken schema": {"response_format": {"type": "json", "schema": {"type": "colour"}}},
    }
    return rng.choice(
        [
            *(Request(kind, COMPLETIONS, good | change, 400) for kind, change in changes.items()),
            Request("unknown adapter", COMPLETIONS, good | {"model": "purple"}, 404),
            Request("unknown route", f"/v1/{rng.randrange(10**6)}", good, 404),
            Request("cut JSON", COMPLETIONS, json.dumps(good).encode()[:-9], 400),
            Request("not UTF-8", CHAT, b'{"messages": "\xff"}', 400),
            Request("no messages", CHAT, {"messages": []}, 400),
            Request("not an image", CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400),
            Request("embedding of a bad id", EMBEDDINGS, {"input": [[1, 2], [10**7]]}, 400),
            Request("unknown response", RESPONSES, {"input": "Hi", "previous_response_id": "resp_0"}, 404),
        ]
    )
