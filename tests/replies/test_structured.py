import json
import random
import re

import jsonschema
import pydantic
import pytest

from forerun import LLM, ArgumentError
from support import commands
from support.scripted import scripted
from support.tiny import outcome
from support.tools import TOOLS, WRITERS, calls_in

HELLO = [{"role": "user", "content": "Hello"}]
LEAVES = [
    {"type": "string", "maxLength": 6},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "string", "pattern": r"^[A-Z]{2}/[0-9]{1,3}$"},
    {"type": "string", "format": "date"},
    {"type": "integer", "minimum": -3, "exclusiveMaximum": 120},
    {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": 7},
    {"type": "number", "minimum": 0.5, "maximum": 2},
    {"type": ["boolean", "null"]},
    {"enum": ["é🙂", "e\u0301", 'a"b', 3, None, [1]]},
    {"const": {"kind": "<|im_end|>"}},
    {"$ref": "#/$defs/chain"},
]
CHAIN = {"type": "object", "properties": {"next": {"$ref": "#/$defs/chain"}}}


def random_schema(draw, depth):
    kind = draw.choice(["object", "object", "array", "tuple", "anyOf"] if depth else ["leaf"])
    inner = [random_schema(draw, draw.randrange(depth)) for _ in range(draw.randint(1, 3) * bool(depth))]
    keys = draw.sample(["name", "type", "pattern", "größe", "a b", 'q"'], len(inner))
    return {
        "leaf": draw.choice(LEAVES),
        "object": {"type": "object", "properties": dict(zip(keys, inner, strict=True)), "required": keys[1:]},
        "array": {"type": "array", "items": [*inner, {}][0], "minItems": draw.randint(0, 2), "maxItems": 3},
        "tuple": {"type": "array", "prefixItems": inner, "items": False, "minItems": len(inner)},
        "anyOf": {"anyOf": inner},
    }[kind]


@pytest.fixture(scope="module")
def drafting(tiny):
    return LLM(tiny(), spec_draft_model=tiny(), threads=1)


@pytest.fixture
def script():
    text = [""]
    first, second = scripted(lambda: text[0])
    with first, second:
        yield lambda new: text.__setitem__(0, new)


def test_over_many_schemas_every_answer_validates_and_drafts_change_nothing(drafting):
    finished = accepted = 0
    (end_of_thought,) = drafting.tokenize("</think>")
    for seed in range(150):
        schema = random_schema(random.Random(seed), 3) | {"$defs": {"chain": CHAIN}}
        call = {"json_schema": schema, "seed": seed, "temperature": seed % 3 / 2, "max_tokens": 250, "logprobs": 0}
        call["logit_bias"] = {end_of_thought: 5}  # or random weights would reason up to the limit
        plain = drafting.chat(HELLO, spec_type="none", **call)
        drafted = drafting.chat(HELLO, spec_type=["auto", "draft-simple", "ngram-cache", "auto"][seed % 4], **call)
        assert outcome(drafted) == outcome(plain), schema
        accepted += drafted.timings.draft_n_accepted
        if plain.finish_reason == "stop":
            finished += 1
            jsonschema.validate(plain.parsed, schema, format_checker=jsonschema.FormatChecker())
    assert finished >= 100
    assert accepted > 500


@pytest.mark.parametrize("kind", ["auto", "ngram-simple"])
def test_forced_tokens_are_drafted_and_always_right(tiny, kind):
    out = LLM(tiny(), spec_type=kind).generate("x", json_schema={"const": {"some": "long and fixed text, é"}})
    assert out.parsed == {"some": "long and fixed text, é"}
    assert out.timings.draft_n == out.timings.draft_n_accepted > 0


def test_a_draft_may_span_the_end_of_reasoning_and_of_the_grammar(tiny, script):
    llm, text = LLM(tiny()), '<think>\nWhy {?\n</think>\n\n{"a": true}'
    script(text)
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    plain = llm.chat(HELLO, json_schema=schema, spec_type="none")

    class TooLong:
        default_length = 200

        def draft(self, requests):
            return [(2 * plain.token_ids)[len(each.tokens) - each.prompt_length :] for each in requests]

    drafted = llm.chat(HELLO, json_schema=schema, spec_type=TooLong())
    assert (drafted.text, drafted.parsed, drafted.message["reasoning_content"]) == (text, {"a": True}, "Why {?")
    assert drafted.token_ids == plain.token_ids
    assert drafted.timings.draft_n_accepted == len(plain.token_ids) - 1


def test_a_pydantic_class_comes_back_as_an_object(llm):
    class Point(pydantic.BaseModel):
        x: int = pydantic.Field(ge=0, le=9)

    class Line(pydantic.BaseModel):
        ends: tuple[Point, Point]

    assert isinstance(llm.chat(HELLO, json_schema=Line).parsed.ends[1], Point)
    cut = llm.chat(HELLO, json_schema=Line, max_tokens=3)
    assert (cut.finish_reason, cut.parsed) == ("length", None)


@pytest.mark.parametrize("regex", [r"[a-c]{3}/\d", r"^(yes|no)\/$", ' é\n"x?'])
def test_a_regex_binds_the_whole_answer(llm, regex):
    for out in llm.generate_batch(["a", "b"], regex=regex, temperature=1, seed=1, ignore_eos=True):
        assert re.fullmatch(regex, out.text)
        assert out.finish_reason == "stop"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True, "minItems": 2}}, "because of uniqueItems:"),
        ({"json_schema": {"properties": {"a": {"type": "string", "pattern": "(?=x)"}}}}, "because of pattern:"),
        ({"json_schema": {"type": "string", "format": "regex"}}, "because of format:"),
        ({"json_schema": {"items": {"$ref": "#/nowhere"}, "type": "array"}}, r"because of \$ref:"),
        ({"json_schema": {"contains": {"const": 1}} | dict.fromkeys(map(str, range(3000)))}, "of contains"),
        ({"json_schema": {"type": "number", "multipleOf": 0.3, "minimum": 0.25, "maximum": 9000}}, "multipleOf"),
        ({"json_schema": {"oneOf": [{"type": "string", "pattern": k} for k in "ab"]}}, "of oneOf"),
        ({"json_schema": {"type": "text"}}, "because of type:"),
        ({"json_schema": "{oops"}, "json_schema .* must be a JSON schema"),
        ({"json_schema": LLM}, "a type that pydantic can describe"),
        ({"regex": "(a"}, "regex"),
        ({"regex": "a\\"}, "regex"),
        ({"regex": "a", "json_schema": {}}, "only one"),
        ({"tools": TOOLS, "tool_choice": "erase"}, "not among the tools.*edit, edit_all"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS * 2}, "Two tools"),
        ({"tools": [{"name": "a b"}]}, "without blanks"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(llm, options, message):
    with pytest.raises(ArgumentError, match=message):
        llm.chat(HELLO, **options)


def test_with_tools_and_a_schema_the_reply_is_either(llm, script):
    call, schema = WRITERS["GENERIC"]([("edit_all", {})]), {"type": "string"}
    script(call)
    out = llm.chat(HELLO, tools=TOOLS, json_schema=schema)
    assert (calls_in(out.message), out.parsed) == ([("edit_all", {})], None)
    script(json.dumps(call))
    out = llm.chat(HELLO, tools=TOOLS, json_schema=schema)
    assert (out.tool_calls, out.parsed) == ([], call)


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_the_command_takes_a_schema_as_text_or_as_a_file(tiny, tmp_path, encoding):
    schema = '\r\n{"enum": ["é"]}\r\n'
    if encoding:
        (tmp_path / "schema.json").write_bytes(schema.encode(encoding))
    given = tmp_path / "schema.json" if encoding else schema
    assert commands.forerun("run", tiny(), "Hi", "--no-think", "--json-schema", given)[:2] == (0, '"é"\n')
