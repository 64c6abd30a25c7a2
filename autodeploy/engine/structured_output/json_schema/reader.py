"""Reads a JSON schema of any draft into one dialect: that of 2020-12, without annotations, and with `Target`s."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT6, DRAFT7, DRAFT202012, specification_with

from autodeploy.engine.structured_output.json_schema import patterns
from autodeploy.engine.structured_output.json_schema.patterns import UnenforceableError

Schema = dict[str, Any] | bool

UNENFORCEABLE = "unenforceable"  # A keyword of our own, whose value says what could not be read.
_MAX_STEPS = 150_000  # About half a second.

_PLAIN = {"type", "enum", "required", "multipleOf", "uniqueItems"}
_PLAIN |= {f"{bound}{what}" for bound in ("min", "max") for what in ("imum", "Length", "Items", "Properties")}
_ONE_SCHEMA = {"additionalProperties", "propertyNames", "not", "if", "then", "else"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_APPLICATORS = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependencies", "dependentSchemas"}
_LACKING = {"contains", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}

# A format that neither these name nor JSON Schema defines is an annotation, such as pydantic's "path".
_ENFORCED_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uri"}
_LACKING_FORMATS = {"regex", "iri", "iri-reference", "idn-email", "idn-hostname", "uri-template"}
_HEX = "[0-9a-fA-F]"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_URI_PART = rf"(?:[\w.~!$&'()*+,;=-]|%{_HEX}{{2}})"
_PATH = f"(?:{_URI_PART}|[:@])"
_RELATIVE_URI = (
    f"^(?://(?:(?:{_URI_PART}|:)*@)?{_URI_PART}*(?::[0-9]*)?(?:/{_PATH}*)*|/(?:{_PATH}+(?:/{_PATH}*)*)?"
    rf"|(?:{_URI_PART}|@)+(?:/{_PATH}*)*)?(?:\?(?:{_PATH}|[/?])*)?(?:#(?:{_PATH}|[/?])*)?$"
)
_FORMAT_SCHEMAS: dict[str, Schema] = {
    "json-pointer": {"pattern": f"^{_POINTER}$"},
    "relative-json-pointer": {"pattern": f"^(?:0|[1-9][0-9]*)(?:#|{_POINTER})$"},
    "uri-reference": {"anyOf": [{"format": "uri"}, {"pattern": _RELATIVE_URI}]},
    "uuid": {"pattern": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$"},
}
_FORMAT_SCHEMAS |= {
    f"uuid{version}": {"pattern": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"}
    for version in range(1, 9)
}


class Budget:
    """The work that rewriting the schemas of one constraint may take, in steps of a few microseconds."""

    def __init__(self) -> None:
        self._steps_left = _MAX_STEPS

    def spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise ValueError("its alternatives and conditions take too much work to rewrite")


@dataclass(eq=False)
class Target:
    """What a `$ref` points to. It is read at first use, since it may refer to itself."""

    reader: "Reader"
    contents: Any
    resolver: Any

    @cached_property
    def schema(self) -> Schema:
        return self.reader.read(self.contents, self.resolver)


class Reader:
    """Reads one document, whose top is `root`."""

    def __init__(self, document: dict[str, Any], budget: Budget) -> None:
        dialect = re.sub("^https(?=://json-schema.org/draft-)", "http", str(document.get("$schema")))
        self._draft: Specification[Any] = specification_with(dialect, default=DRAFT202012)
        self._budget = budget
        self._targets: dict[int, Target] = {}
        resource = self._draft.create_resource(document)
        uri = resource.id() or ""
        registry: Registry[Any] = Registry().with_resource(uri, resource).crawl()
        self.root = self._target(document, registry.resolver(uri))

    def _target(self, contents: Any, resolver: Any) -> Target:
        return self._targets.setdefault(id(contents), Target(self, contents, resolver))

    def read(self, contents: Any, resolver: Any) -> Schema:
        """Reads a schema, whose references `resolver` can look up."""
        self._budget.spend(1)
        if isinstance(contents, bool):
            return contents
        if not isinstance(contents, dict):
            raise ValueError("a schema must be an object or a boolean")
        if "$ref" in contents and self._draft in (DRAFT4, DRAFT6, DRAFT7):  # They ignore the keywords beside it.
            contents = {"$ref": contents["$ref"]}
        schema: dict[str, Any] = {}
        further: list[Schema] = []
        for keyword in contents:
            try:
                self._read_keyword(keyword, contents, resolver, schema, further)
            except UnenforceableError as error:
                further.append({UNENFORCEABLE: str(error)})
            except (AttributeError, KeyError, TypeError):
                raise ValueError(f"the value of {keyword!r} is not as JSON Schema defines it") from None
        if "patternProperties" in contents and "patternProperties" not in schema:
            schema.pop("additionalProperties", None)  # It would ban the properties that the patterns allow.
        if further:
            schema["allOf"] = schema.get("allOf", []) + further
        return schema

    def _read_keyword(
        self, keyword: str, contents: dict[str, Any], resolver: Any, schema: dict[str, Any], further: list[Schema]
    ) -> None:
        """Adds a keyword's meaning to `schema`, or as `further` schemas that must hold too."""

        def read(part: Any) -> Schema:
            if not isinstance(part, dict):
                return self.read(part, resolver)
            return self.read(part, resolver.in_subresource(self._draft.create_resource(part)))

        value = contents[keyword]
        match keyword:
            case "$ref":
                schema[keyword] = self._look_up(value, resolver)
            case "const":
                further.append({"enum": [value]})
            case "exclusiveMinimum" | "exclusiveMaximum" if isinstance(value, bool):  # Draft 4.
                bound = keyword.removeprefix("exclusive").lower()
                if value and bound in contents:
                    schema[keyword] = contents[bound]
            case "exclusiveMinimum" | "exclusiveMaximum":
                schema[keyword] = value
            case "pattern":
                for pattern in patterns.translate(value):
                    self._budget.spend(len(pattern) // 4)
                    further.append({"pattern": pattern})
            case "format" if value in _LACKING_FORMATS:
                raise UnenforceableError(f"it has the format {value!r}")
            case "format" if value in _ENFORCED_FORMATS:
                schema[keyword] = value
            case "format" if value in _FORMAT_SCHEMAS:
                further.append(_FORMAT_SCHEMAS[value])
            case "properties":
                schema[keyword] = {name: read(part) for name, part in value.items()}
            case "patternProperties":
                translated = {patterns.translate_one(name): read(part) for name, part in value.items()}
                if len(translated) < len(value):
                    raise UnenforceableError("two of its 'patternProperties' mean the same")
                schema[keyword] = translated
            case "items" if isinstance(value, list):  # Before 2020-12.
                schema["prefixItems"] = list(map(read, value))
                schema["items"] = read(contents.get("additionalItems", True))
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                for name, needs in value.items():
                    present = {"required": [name, *needs]} if isinstance(needs, list) else read(needs)
                    further.append({"anyOf": [{"properties": {name: False}}, present]})
            case "unevaluatedProperties" if not contents.keys() & _APPLICATORS:
                schema["additionalProperties"] = read(contents.get("additionalProperties", value))
            case _ if keyword in _LACKING:
                raise UnenforceableError(f"it has {keyword!r}")
            case _ if keyword in _ONE_SCHEMA or keyword == "items":
                schema[keyword] = read(value)
            case _ if keyword in _SCHEMA_LISTS:
                schema[keyword] = list(map(read, value))
            case _ if keyword in _PLAIN:
                schema[keyword] = value

    def _look_up(self, reference: str, resolver: Any) -> Target:
        try:
            resolved = resolver.lookup(reference)
        except Unresolvable:
            raise ValueError(f"the reference {reference!r} points to nothing in this schema") from None
        return self._target(resolved.contents, resolved.resolver)
