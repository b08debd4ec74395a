"""Structured output, end to end. The model is sampled hot, so the grammar alone keeps it in line."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

WORD = {"type": "string", "maxLength": 12}
SMALL = {"type": "integer", "minimum": 0, "maximum": 99}
FLAG = {"type": "boolean"}


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def array(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def pattern(expression):
    return {"type": "string", "pattern": f"^{expression}$"}


# Every schema bounds its values, so that every output ends.
SCHEMAS = {
    "null": {"type": "null"},
    "boolean": FLAG,
    "small integer": SMALL,
    "negative integer": {"type": "integer", "minimum": -500, "maximum": -17},
    "integer around zero": {"type": "integer", "minimum": -3, "maximum": 1200},
    "exclusive bounds": {"type": "integer", "exclusiveMinimum": 9, "exclusiveMaximum": 12},
    "large integer": {"type": "integer", "minimum": 10**12, "maximum": 10**15},
    "fraction": {"type": "number", "minimum": 0, "maximum": 1},
    "signed number": {"type": "number", "minimum": -2.5, "maximum": 7.25},
    "short string": WORD,
    "exact length": {"type": "string", "minLength": 5, "maxLength": 5},
    "empty string": {"type": "string", "maxLength": 0},
    "postcode": pattern("[A-Z]{2}[0-9]{1,2} [0-9][A-Z]{2}"),
    "colour": pattern("#[0-9a-f]{6}"),
    "alternatives in a pattern": pattern("(cat|dog)s?-\\d{2}"),
    "greek letters": pattern("[α-ω]{3,6}"),
    "a quote in a pattern": pattern('a"b'),
    "a backslash in a pattern": pattern(r"C:\\[a-z]{2}"),
    "control characters in a pattern": pattern(r"a\tb\n{2}"),
    "date": {"type": "string", "format": "date"},
    "uuid": {"type": "string", "format": "uuid"},
    "ipv4": {"type": "string", "format": "ipv4"},
    "constant": {"const": "only this"},
    "constant object": {"const": {"a": [1, 2], "b": None}},
    "string enum": {"enum": ["red", "green", "blue"]},
    "mixed enum": {"enum": [1, "one", None, True, 2.5]},
    "enum with escapes": {"enum": ['say "hi"', "back\\slash", "line\nbreak"]},
    "enum beyond ASCII": {"enum": ["naïve", "日本語", "🙂"]},
    "long enum": {"enum": [f"item-{number}" for number in range(300)]},
    "list of types": {"type": ["boolean", "null"]},
    "any of": {"anyOf": [SMALL, WORD, {"type": "null"}]},
    "one of": {"oneOf": [FLAG, SMALL]},
    "all of one": {"allOf": [record(id=SMALL)]},
    "array of integers": array(SMALL, 1, 5),
    "array of fixed length": array(FLAG, 4, 4),
    "empty array": array(WORD, 0, 0),
    "matrix": array(array(SMALL, 2, 2), 2, 2),
    "tuple": {"type": "array", "prefixItems": [WORD, SMALL, FLAG], "items": False, "minItems": 3},
    "tuple with a tail": {"type": "array", "prefixItems": [FLAG], "items": SMALL, "minItems": 2, "maxItems": 4},
    "array of records": array(record(name=WORD, done=FLAG), 1, 2),
    "empty record": record(),
    "person": record(name=WORD, age=SMALL, member=FLAG),
    "optional fields": record([], a=SMALL, b=FLAG, c=WORD),
    "some optional fields": record(["b"], a=SMALL, b=FLAG, c=SMALL),
    "a required field that is only named": {**record(["a"], b=FLAG), "additionalProperties": SMALL, "maxProperties": 2},
    "nested records": record(outer=record(middle=record(inner=SMALL))),
    "odd keys": record(**{"with space": FLAG, "ключ": SMALL, "a.b-c": FLAG}),
    "keys named like keywords": record(type=WORD, properties=SMALL, items=FLAG),
    "nullable field": record(note={"anyOf": [WORD, {"type": "null"}]}),
    "annotations": {**record(size={**SMALL, "description": "In cm", "default": 3}), "title": "Box"},
    "references": {**record(a={"$ref": "#/$defs/p"}, b={"$ref": "#/$defs/p"}), "$defs": {"p": record(x=SMALL)}},
    "older definitions": {**array({"$ref": "#/definitions/c"}, 1), "definitions": {"c": {"enum": ["x", "y"]}}},
    "recursive list": record(["value"], value=FLAG, next={"$ref": "#"}),
    "tagged union": {"anyOf": [record(kind={"const": "dot"}), record(kind={"const": "disc"}, radius=SMALL)]},
    "map": {
        "type": "object",
        "propertyNames": pattern("[a-z]{3}"),
        "additionalProperties": SMALL,
        "minProperties": 1,
        "maxProperties": 2,
    },
    "tool call": record(name={"const": "weather"}, arguments=record(city=WORD, unit={"enum": ["C", "F"]})),
}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module("--constrained-json-disable-any-whitespace")


def request(server, seed=0, text="Answer in JSON:", **parameters):
    parameters = {"max_new_tokens": 300, "temperature": 1.5, "sampling_seed": seed, **parameters}
    return server.post("/generate", {"text": text, "sampling_params": parameters})


def generate(server, *arguments, **parameters):
    response = request(server, *arguments, **parameters)
    assert response.status_code == 200, response.text
    assert response.json()["meta_info"]["finish_reason"]["type"] == "stop", response.text
    return response.json()["text"]


@pytest.fixture(scope="module")
def outputs(server):
    """All at once, so that the grammars share steps and finish at different ones."""
    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        return {
            name: pool.submit(generate, server, seed, json_schema=json.dumps(schema))
            for seed, (name, schema) in enumerate(SCHEMAS.items())
        }


@pytest.mark.parametrize("name", SCHEMAS)
def test_output_validates(outputs, name):
    validator = jsonschema.Draft202012Validator(SCHEMAS[name], format_checker=jsonschema.FormatChecker())
    validator.validate(json.loads(outputs[name].result()))


def test_a_grammar_gives_alone_what_it_gave_in_a_batch(server, outputs, device):
    if device != "cpu":
        pytest.skip("only the CPU's logits keep their bits by default")
    seed = list(SCHEMAS).index("person")
    assert generate(server, seed, json_schema=json.dumps(SCHEMAS["person"])) == outputs["person"].result()


def test_a_bounded_string_holds_no_raw_control_character(server):
    tokens = server.post("/tokenize", {"prompt": ["\t", "\x0c"]}).json()["tokens"]
    text = generate(server, json_schema=json.dumps(WORD), logit_bias={token: 100 for (token,) in tokens})
    jsonschema.validate(json.loads(text), WORD)


def test_regex(server):
    expression = r"(GET|PUT) /[a-z]{2,8}/\d{3}"
    assert re.fullmatch(expression, generate(server, regex=expression))


@pytest.mark.parametrize(("expression", "text"), [(r"\Ayes\Z", "yes"), (r"\x41b[\x42]", "AbB")])
def test_regex_escapes(server, expression, text):
    assert generate(server, regex=expression) == text


@pytest.mark.parametrize(
    ("schema", "start"),
    [
        ({"type": "object", "required": ["x"]}, '{"x": '),
        ({"type": "object", "minProperties": 1}, '{"'),
        ({"type": "array", "minItems": 1}, "["),
    ],
)
def test_contents_that_are_not_described_may_be_anything(server, schema, start):
    text = request(server, json_schema=json.dumps(schema), max_new_tokens=8).json()["text"]
    assert text.startswith(start) and text != "[]"


def test_a_schema_in_a_structural_tag_is_read_like_any_other(server):
    structure = {"begin": "<call>", "schema": {"type": "object", "required": ["x"]}, "end": "</call>"}
    tag = {"type": "structural_tag", "structures": [structure], "triggers": ["<call>"], "at_least_one": True}
    text = request(server, structural_tag=json.dumps(tag), max_new_tokens=16, temperature=0).json()["text"]
    assert re.match(r'<call>\{\s*"x"', text)


def test_ebnf(server):
    grammar = 'root ::= digit (" + " digit){1,3} "."\ndigit ::= [0-9]'
    assert re.fullmatch(r"\d( \+ \d){1,3}\.", generate(server, ebnf=grammar))


def test_structural_tag(server):
    structure = {"begin": "<call>", "schema": record(on=FLAG), "end": "</call>"}
    tag = {"type": "structural_tag", "structures": [structure], "triggers": ["<call>"], "at_least_one": True}
    text = request(server, structural_tag=json.dumps(tag), max_new_tokens=60, temperature=0).json()["text"]
    call = re.match(r"<call>(.*?)</call>", text, re.DOTALL)
    assert call, text
    jsonschema.validate(json.loads(call[1]), structure["schema"])


def test_a_complete_text_ends_even_when_eos_is_ignored(server):
    assert generate(server, regex="yes|no", ignore_eos=True) in ("yes", "no")


@pytest.mark.parametrize(
    ("parameters", "reason"),
    [
        ({"json_schema": '{"type": "strnig"}'}, "strnig"),
        ({"json_schema": '{"$ref": "#/$defs/nothing"}'}, "nothing"),
        ({"json_schema": '{"enum": []}'}, "enum"),
        ({"regex": "(ab"}, "parenthes"),
        ({"ebnf": "root ::= missing"}, "missing"),
        ({"json_schema": json.dumps(record(["absent"], a=FLAG))}, "absent"),
        ({"json_schema": '{"type": "number", "minimum": 1e-8, "maximum": 1e-7}'}, "No text"),
        ({"regex": r"a\hb"}, "escape"),
        ({"regex": r"(?=a)a"}, "Lookahead"),
        ({"regex": r"a\b"}, "boundary"),
        ({"regex": r"(a)\1"}, "Backreference"),
        ({"regex": r"\p{L}"}, "Unicode"),
        ({"regex": r"[^\s\S]"}, "No text"),
        ({"ebnf": "root ::= root"}, "No text"),
    ],
)
def test_a_bad_grammar_is_refused_with_the_reason(server, parameters, reason):
    response = request(server, **parameters)
    assert response.status_code == 400
    assert reason in response.text
    assert generate(server, regex="ok") == "ok"
