"""The soak's mix of requests. No two good ones are the same, so a cache that never forgets shows as growth."""

import json
import random
from dataclasses import dataclass, replace

ADAPTERS = ("red", "green", "blue", "grey")
MAX_SEQ_LEN = 256
COMPLETIONS, CHAT, EMBEDDINGS, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/v1/responses"
_WORDS = ("the", "sea", "moon", "of", "café", "rises", "over", "twelve", "old", "ships", "日本", "and", "why?", "🙂")
_OPENINGS = (
    "",
    "You are a lighthouse keeper who answers in few words. ",
    "Here is a long and true tale of the sea. " * 2,
)


@dataclass(frozen=True)
class Request:
    kind: str
    path: str
    body: dict | bytes
    status: int = 200
    # Its client hangs up: "sending" the body, "waiting" for the reply, or "reading" after the first chunk.
    leaves: str | None = None

    def encoded(self):
        return self.body if isinstance(self.body, bytes) else json.dumps(self.body).encode()

    def whole(self):
        """The same, from a client that waits for the answer in one piece."""
        return replace(self, body={key: x for key, x in self.body.items() if key != "stream"}, leaves=None)


def mix(count, seed):
    dice = random.Random(seed)
    return [dice.choices([_good, _hang_up, _bad], [75, 10, 15])[0](dice) for _ in range(count)]


def _text(dice):
    """Of few words, since the tokenizer keeps up to 10,000 that it has seen, which would look like a leak."""
    words = dice.choices(_WORDS, k=dice.randint(1, 12))
    return dice.choice(_OPENINGS) + " ".join([*str(dice.randrange(10**6)), *words])


def _settings(dice):
    sampled = {"temperature": dice.uniform(0.5, 1.5), "seed": dice.randrange(10**9)}
    ways = [{"temperature": 0}, sampled, sampled | {"top_p": 0.9}, sampled | {"top_k": 20, "n": 2}]
    extras = [{}, {}, {"stop": ["e", "th"]}, {"repetition_penalty": 1.3}, {"logit_bias": {dice.randrange(256): 4}}]
    basics = {"max_tokens": dice.randint(1, 24), "stream": dice.random() < 0.5}
    return basics | dice.choice(ways) | dice.choice(extras)


def _grammar(dice):
    number = dice.randrange(1, 10**4)
    schema = {"type": "object", "properties": {f"n{number}": {"type": "integer"}}, "required": [f"n{number}"]}
    return dice.choice(
        [
            {"type": "json_object"},
            {"type": "json_schema", "json_schema": {"name": "own", "schema": schema}},
            {"type": "regex", "regex": f"[a-f]{{2,9}}-{number}"},
            {"type": "ebnf", "ebnf": 'root ::= ("yes" | "no") (" " root)?'},
        ]
    )


def _good(dice, kinds=("text", "ids", "chat", "grammar", "scores", "prompts", "embedding", "response")):
    kind, text, settings = dice.choice(kinds), _text(dice), _settings(dice)
    messages = [{"role": "user", "content": text}]
    path, body = {
        "text": (COMPLETIONS, settings | {"prompt": text, "logprobs": 1}),
        "ids": (COMPLETIONS, settings | {"prompt": dice.choices(range(256), k=dice.randint(1, 200)), "logprobs": 0}),
        "chat": (CHAT, settings | {"messages": messages, "logprobs": True}),
        "grammar": (CHAT, settings | {"messages": messages, "response_format": _grammar(dice)}),
        "scores": (COMPLETIONS, settings | {"prompt": text, "echo": True, "logprobs": 0}),
        "prompts": (COMPLETIONS, settings | {"prompt": [text, _text(dice)]}),
        "embedding": (EMBEDDINGS, {"input": [text, _text(dice)]}),
        "response": (RESPONSES, {"input": text, "max_output_tokens": 16, "temperature": 0, "store": False}),
    }[kind]
    return Request(kind, path, body | ({"model": dice.choice(ADAPTERS)} if dice.random() < 0.3 else {}))


def _hang_up(dice):
    request, leaves = (
        _good(dice, ("text", "chat", "grammar", "prompts")),
        dice.choice(["sending", "waiting", "reading"]),
    )
    body = request.body | {"max_tokens": 48, "stream": leaves == "reading" or request.body["stream"]}
    return replace(request, kind=f"hang-up while {leaves}", body=body, leaves=leaves)


def _bad(dice):
    good = {"prompt": _text(dice), "max_tokens": 8, "stream": dice.random() < 0.5}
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
        "broken regex": {"response_format": {"type": "regex", "regex": f"({dice.randrange(10**6)}"}},
        "broken schema": {"response_format": {"type": "json", "schema": {"type": "colour"}}},
    }
    return dice.choice(
        [
            *(Request(kind, COMPLETIONS, good | change, 400) for kind, change in changes.items()),
            Request("unknown adapter", COMPLETIONS, good | {"model": "purple"}, 404),
            Request("unknown route", f"/v1/{dice.randrange(10**6)}", good, 404),
            Request("cut JSON", COMPLETIONS, json.dumps(good).encode()[:-9], 400),
            Request("not UTF-8", CHAT, b'{"messages": "\xff"}', 400),
            Request("no messages", CHAT, {"messages": []}, 400),
            Request("not an image", CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400),
            Request("embedding of a bad id", EMBEDDINGS, {"input": [[1, 2], [10**7]]}, 400),
            Request("unknown response", RESPONSES, {"input": "Hi", "previous_response_id": "resp_0"}, 404),
        ]
    )
