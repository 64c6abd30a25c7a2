"""Schemas that llguidance takes only once they are rewritten. jsonschema-rs and Python's `re` are the references."""

import json
import random
import re
import uuid
from itertools import product
from pathlib import Path
from typing import Literal

import jsonschema_rs
import pydantic
import pytest

from autodeploy import GuidedDecodingParams
from autodeploy.config.guided_decoding import GrammarError
from autodeploy.engine.structured_output.grammar import GrammarCompiler
from autodeploy.engine.structured_output.json_schema.patterns import UnenforceableError
from autodeploy.engine.structured_output.json_schema.reader import Budget
from autodeploy.engine.structured_output.json_schema.rewriter import rewrite
from tests.support import tiny

TOKENIZER = tiny.tokenizer()
GRAMMARS = GrammarCompiler(TOKENIZER, len(TOKENIZER), is_expected=True)
LENIENT = {"x-guidance": {"lenient": True}}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
STRING = {"type": "string"}
INTEGER = {"type": "integer"}
VALUES = [None, True, False, 0, 1, 2, 3, 1.5, "", "a", "b", "ab", "abc", [], ["a"], ["a", "b"], ["a", "a"], [1], {}]
VALUES += [{"a": a} for a in (1, "a", None)] + [{"b": b} for b in (1, "a")] + [{"c": 1}, {"ab": 1}]
VALUES += [{"a": a, "b": b} for a, b in product((1, 2, "a"), repeat=2)]
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def accepted(constraint, values, kind="json"):
    grammar = GRAMMARS.compile(GuidedDecodingParams(**{kind: constraint}), [])

    def accepts(value):
        matcher = grammar.ll_matcher.deep_copy()
        tokens = grammar.vocabulary.ll_tokenizer.tokenize_str(json.dumps(value, ensure_ascii=False))
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    return [value for value in values if accepts(value)]


def fitting(schema, values):
    return list(filter(jsonschema_rs.validator_for(schema).is_valid, values))


def pair(**keywords):
    return {"type": "object", "properties": {"a": {}, "b": {}}} | keywords


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"$ref": "#/$defs/a"}, {"type": "null"}], "$defs": {"a": STRING}},
        {
            "oneOf": [{"$ref": "#tree"}, STRING],
            "$defs": {"a": {"$anchor": "tree", "type": "array", "items": {"$ref": "#"}}},
        },
        pair(oneOf=[{"required": ["a"]}, {"required": ["b"]}]),
        pair(oneOf=[{"properties": {"a": {"const": number}}} for number in (1, 2)]),
        pair(oneOf=[{"properties": {"a": {"const": value}}} for value in (1, True)]),
        {"oneOf": [{"enum": ["ab", 1]}, STRING]},
        {"type": "number", "oneOf": [{"maximum": 1}, {"maximum": 2}]},
        {"oneOf": [{"properties": {name: INTEGER}, "additionalProperties": False} for name in "ab"]},
        {"not": {"enum": [True, 1, "a", None]}},
        {"not": {"not": {"maxItems": 1}}},
        pair(**{"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}, "else": {"required": ["a"]}}),
        pair(dependentRequired={"a": ["b"]}),
        DRAFT_7 | pair(dependencies={"b": {"properties": {"a": STRING}}}),
        DRAFT_7 | {"not": {"$ref": "#/definitions/a", "minLength": 2}, "definitions": {"a": STRING}},
        {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},  # zod's record.
        {"propertyNames": {"$ref": "#/$defs/a"}, "$defs": {"a": {"enum": ["a", "b"]}}},
        pair(propertyNames={"pattern": "^a"}),
        {"propertyNames": {"minLength": 2}},
        {"propertyNames": False},
        pair(minProperties=1),
        pair(minProperties=2, required=["a"]),
        {"properties": {"a": INTEGER}, "unevaluatedProperties": False},
        {"items": {"enum": ["a", "b", 1]}, "uniqueItems": True},
        {"items": STRING, "uniqueItems": True, "maxItems": 1},
        {"type": "array", "uniqueItems": False},
        {"type": "string", "format": "colour"},
    ],
)
def test_a_rewritten_schema_allows_exactly_the_values_that_fit(schema):
    assert json.dumps(accepted(schema, VALUES)) == json.dumps(fitting(schema, VALUES))


def random_schema(generator, depth):
    def part():
        return random_schema(generator, depth - 1)

    makers = {
        "type": lambda: generator.sample(["null", "boolean", "integer", "number", "string", "array", "object"], 2),
        "enum": lambda: generator.sample(VALUES[:14], 3),
        "required": lambda: generator.sample("ab", generator.randint(1, 2)),
        "pattern": lambda: "^a",
    }
    for bound in ("minimum", "exclusiveMaximum", "minLength", "maxItems", "minItems", "minProperties"):
        makers[bound] = lambda: generator.randint(0, 2)
    if depth:
        makers |= dict.fromkeys(("not", "if", "then", "else", "items", "additionalProperties"), part)
        makers |= dict.fromkeys(("oneOf", "anyOf", "allOf"), lambda: [part(), part()])
        makers |= dict.fromkeys(("properties", "dependentSchemas"), lambda: {generator.choice("ab"): part()})
    if generator.random() < 0.1:
        return generator.random() < 0.5
    return {keyword: makers[keyword]() for keyword in generator.sample(list(makers), generator.randint(1, 3))}


@pytest.mark.parametrize("count", [300, pytest.param(4000, marks=pytest.mark.heavy)])
def test_random_schemas_keep_their_meaning(count):
    generator = random.Random(0)
    num_rewritten = 0
    for _ in range(count):
        schema = {"oneOf": [random_schema(generator, 2), random_schema(generator, 2)]}
        try:
            rewritten = rewrite(schema, is_lenient=False, budget=Budget())
        except UnenforceableError:
            continue
        num_rewritten += 1
        assert not re.search('"(oneOf|not|if)"', json.dumps(rewritten))
        rewritten = json.loads(re.sub(r"\\\\x\{(..)\}", r"\\\\x\1", json.dumps(rewritten)))  # JavaScript's spelling.
        assert json.dumps(fitting(rewritten, VALUES)) == json.dumps(fitting(schema, VALUES)), schema
    assert num_rewritten > count / 4


def test_pydantics_types():
    class Job(pydantic.BaseModel):
        id: pydantic.UUID4
        folder: Path
        flags: set[Literal["r", "w"]]

    good = {"id": str(uuid.UUID(int=7, version=4)), "folder": "/a", "flags": ["w", "r"]}
    bad = [good | {"id": str(uuid.UUID(int=7, version=1))}, good | {"flags": ["r", "r"]}]
    assert accepted(Job, [good, *bad]) == [good]


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("^[^]a[]?$", ["\na"], ["a"]),
        (r"^{[\w-.]+}$", ["{a-.}"], ["{a,}"]),
        (r"^a{,2}\e\/$", ["a{,2}e/"], ["ae/"]),
        (r"^[[&&\b]\cI\0?$", ["[\t", "&\t", "\b\t"], ["a\t"]),
        (r"^(?<$x>\uD83D\uDE00|\u00e9|\x41)$", ["😀", "é", "A"], ["a"]),
        (r"^(?=.*\d)(?=.*[a-z]).{3,}$", ["a1B"], ["abc", "123", "a1"]),
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", ["-1.5", "0"], ["", "-.", "a"]),  # pydantic's Decimal.
        (ZOD_EMAIL, ["a.b@c.de"], [".a@c.de", "a..b@c.de", "a@c"]),
    ],
)
def test_a_pattern_in_javascripts_dialect(pattern, good, bad):
    assert accepted(STRING | {"pattern": pattern}, good + bad) == good


@pytest.mark.parametrize("excluded", ["a", "ab|b$", "$", ".*a", ".*aa", ".*ab", "^a", "[ab]*$", "[^a]*$", r"\s*$"])
def test_a_negative_look_ahead_at_the_start(excluded):
    pattern = f"^(?!{excluded})"
    texts = ["".join(text) for length in range(5) for text in product("abc\n", repeat=length)]
    expected = [text for text in texts if re.match(pattern.replace("$", r"\Z"), text)]
    assert accepted(STRING | {"pattern": pattern}, texts) == expected


def test_a_regex_beside_a_rewritten_schema_keeps_its_meaning():
    regexes = [{"type": "regex", "pattern": pattern} for pattern in ("[1-5&&[^3]]", r"[\d-.]{2}")]
    elements = [*regexes, {"type": "json_schema", "json_schema": {"enum": [None, 1], "not": INTEGER}}]
    tag = json.dumps({"type": "structural_tag", "format": {"type": "or", "elements": elements}})
    assert accepted(tag, [2, 3, -3, None], "structural_tag") == [2, -3, None]


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [("uri-reference", ["a:b", "../a?b#c", ""], ["a b", "1:b"]), ("json-pointer", ["", "/a~0"], ["a", "/~"])],
)
def test_formats_that_become_patterns(pattern, good, bad):
    assert accepted(STRING | {"format": pattern}, good + bad) == good


@pytest.mark.parametrize(
    ("part", "cause", "value"),
    [
        (pydantic.TypeAdapter(set[str]).json_schema(), "uniqueItems", ["a", "a"]),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", 1),
        ({"not": {"pattern": "a"}}, "'not'", "a"),
        ({"contains": STRING}, "contains", []),
        (STRING | {"pattern": r"(a)\1"}, "back-reference", "b"),
        (STRING | {"pattern": "a(?<!b)"}, "look-around", "b"),
        ({"patternProperties": {"(?<x>a)": STRING, "(?<y>a)": {}}}, "patternProperties", {}),
        (pair(minProperties=2), "minProperties", {}),
    ],
)
def test_the_rest_names_lenient_which_gives_up_only_that_part(part, cause, value):
    schema = {"type": "array", "prefixItems": [part, {"not": STRING}]}
    with pytest.raises(GrammarError, match=f"({cause}).*" + re.escape('"x-guidance": {"lenient": true}')):
        accepted(schema, [])
    assert accepted(schema | LENIENT, [[value, 1], [value, "a"]]) == [[value, 1]]


@pytest.mark.parametrize("schema", [{"$ref": "#/nowhere"}, {"type": "colour"}, {"not": {}}, {"oneOf": 1}])
def test_lenient_is_not_advised_for_an_invalid_schema(schema):
    with pytest.raises(GrammarError) as caught:
        accepted(schema | {"type": schema.get("type", "string"), "minLength": 2, "maxLength": 1}, [])
    assert "lenient" not in str(caught.value)


@pytest.mark.heavy
def test_rewriting_has_a_budget():
    definitions = {"0": STRING}
    for number in range(1, 40):  # Written out, its opposite has 2**40 parts.
        definitions[str(number)] = {"properties": {name: {"$ref": f"#/$defs/{number - 1}"} for name in "ab"}}
    with pytest.raises(GrammarError, match="too much work"):
        accepted({"not": {"$ref": "#/$defs/39"}, "$defs": definitions}, [])
