"""The schema that enforces tool_choice, judged by jsonschema."""

import json

import jsonschema
import pytest

pytestmark = pytest.mark.sanitized


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def with_definition(kind):
    return {"properties": {"x": {"$ref": "#/$defs/X"}, "child": {"$ref": "#"}}, "$defs": {"X": {"type": kind}}}


TOOLS = [tool("count", with_definition("integer")), tool('say "hi"', with_definition("string")), tool("ping", None)]
COUNT = {"name": "count", "parameters": {"x": 1, "child": {"x": 2}}}
SAY = {"name": 'say "hi"', "parameters": {"x": "a"}}


@pytest.mark.parametrize(
    ("choice", "reply", "admitted"),
    [
        ({"parallel": True}, [COUNT, SAY, {"name": "ping", "parameters": {}}], True),
        ({"parallel": True}, [], False),
        ({}, [SAY], True),
        ({}, [COUNT, SAY], False),
        ({}, [{**SAY, "parameters": {"x": 1}}], False),
        ({}, [{**COUNT, "parameters": {"child": {"x": "a"}}}], False),
        ({}, [{**COUNT, "parameters": 3}], False),
        ({}, [{"name": "ping", "parameters": {"x": 1}}], False),
        ({}, [{"name": "other", "parameters": {}}], False),
        ({"name": SAY["name"], "parallel": True}, [SAY], True),
        ({"name": SAY["name"], "parallel": True}, [SAY, SAY], False),
        ({"name": SAY["name"]}, [COUNT], False),
    ],
)
def test_what_the_schema_admits(driver, choice, reply, admitted):
    schema = json.loads(driver("schema", tools=TOOLS, **choice)["text"])
    assert jsonschema.Draft202012Validator(schema).is_valid(reply) == admitted


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"tools": None}, "no tools"),
        ({"tools": {}}, "must be an array"),
        ({"tools": TOOLS, "name": "other"}, '"other"'),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [TOOLS[0], {"function": {}}]}, "tools[1]: A function needs a name"),
        ({"tools": [tool("f", "object")]}, "parameters: A schema must be an object"),
        ({"tools": [tool("f", {"properties": {"x": {"type": "strnig"}}})]}, 'properties: x: type: "strnig"'),
        ({"tools": [tool("f", {"required": "x"})]}, "required: Expected an array"),
    ],
)
def test_errors_name_their_cause(driver, request_, cause):
    assert cause in driver("schema", **request_)["error"]
