"""Each way of describing an answer's form, as a grammar in llguidance's Lark. Pure."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from xpuray.errors import RequestError
from xpuray.requests.sampling_params import STRUCTURE_KINDS, StructuredOutputsParams
from xpuray.text.parts import Thinking
from xpuray.text.tools.lark import PARAM, Lark, checked_text, json_rule

CALLS = "tools"  # the name of the grammar of calls
MAX_CALLS_BYTES = 1 << 20  # the grammar of all tools together
# The converter from GBNF is Python, and its time can grow with the product of these.
MAX_GBNF_RULES = 500
MAX_GBNF_BYTES = 64 << 10

_LARK = re.compile(r"^[ \t]*(%llguidance\b|\??start[ \t]*:(?!:))", re.MULTILINE)
_COMPACT = {"whitespace_flexible": False}


def answer_grammar(params: StructuredOutputsParams) -> str:
    if not isinstance(params, StructuredOutputsParams):
        raise RequestError("structured_outputs must be a StructuredOutputsParams.", PARAM)
    given = [kind for kind in STRUCTURE_KINDS if getattr(params, kind) is not None]
    if params.json_object is False:
        given.remove("json_object")
    if len(given) != 1:
        found = " and ".join(given) or "none"
        message = f"structured_outputs takes exactly one of {', '.join(STRUCTURE_KINDS)}, and has {found}."
        raise RequestError(message, PARAM)
    match given[0]:
        case "json":
            return f"start: {json_rule(_read_schema(params.json), _spacing(params))}"
        case "json_object":
            return f"start: {json_rule({'type': 'object'}, _spacing(params))}"
        case "regex":
            pattern = regex_to_lark(checked_text("The regex", params.regex), "d")
            return f"start: /{pattern}/" if pattern else 'start: ""'
        case "choice":
            return _choice_grammar(params.choice)
        case _:
            return _as_lark(checked_text("The grammar", params.grammar))


def reply_grammar(answers: Mapping[str, str], thinking: Thinking | None, special: Callable[[str], int | None]) -> str:
    """Free reasoning, and then one of the named grammars. Each keeps its own names and what it ignores."""
    tokens = Lark(special).tokens
    header = tokens(thinking.answer_header) if thinking else ""
    answer = " | ".join(f"@{name}" if name == CALLS else f"{header} @{name}" for name in answers)
    if thinking is None:
        lark = f"start: {answer}"
    else:
        end, rest = special(thinking.end), f"thought {tokens(thinking.next_message) or 'BREAK?'}"
        reasoning = rest if thinking.is_open else f"({tokens(thinking.start)} {rest})?"
        closing = json.dumps(thinking.end)
        if end is None:
            thought = f"thought[lazy]: TEXT {closing}"
        else:  # spelt in other tokens, the tag would end the reasoning for the parser and not for the grammar
            thought = f"thought: UNCLOSED <[{end}]>\nUNCLOSED: TEXT & ~(TEXT {closing} TEXT)"
        lark = f"start: {reasoning} ({answer})\n{thought}\nTEXT: /(?s:.*)/\nBREAK: /\\n{{1,2}}/"
    named = [{"name": name, "lark_grammar": text} for name, text in answers.items()]
    return json.dumps({"grammars": [{"lark_grammar": lark}, *named]})


def _read_schema(schema: object) -> Mapping[str, Any] | bool:
    if isinstance(schema, str):
        text = checked_text("The schema", schema)
        try:
            schema = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The schema is not JSON: {error}.", PARAM) from None
    if not isinstance(schema, Mapping | bool):
        raise RequestError("The schema must be a JSON object.", PARAM)
    return schema


def _spacing(params: StructuredOutputsParams) -> Mapping[str, Any] | None:
    if params.whitespace_pattern is None:
        return _COMPACT if params.disable_any_whitespace else None
    if params.disable_any_whitespace:
        raise RequestError("Give disable_any_whitespace or whitespace_pattern, not both.", PARAM)
    pattern = checked_text("whitespace_pattern", params.whitespace_pattern)
    return {"whitespace_pattern": pattern} if pattern else _COMPACT


def _choice_grammar(choices: object) -> str:
    if not isinstance(choices, list | tuple) or not choices or not all(isinstance(each, str) for each in choices):
        raise RequestError("choice must be a list of one or more strings.", PARAM)
    checked_text("The list of choices", "|".join(choices))
    # As one terminal, since a parser's row holds only so many alternatives.
    return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in choices)


def _as_lark(grammar: str) -> str:
    if _LARK.search(grammar):
        return grammar
    if grammar.count("::=") > MAX_GBNF_RULES or len(grammar.encode()) > MAX_GBNF_BYTES:
        most = f"at most {MAX_GBNF_RULES:,} rules and {MAX_GBNF_BYTES:,} bytes"
        raise RequestError(f"A GBNF grammar may have {most}. Shorten it, or write it in Lark.", PARAM)
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the converter raises the base class
        reason = " ".join(str(error).split())[:300]
        raise RequestError(f"The grammar has no Lark `start:` rule, and is not valid GBNF: {reason}", PARAM) from None
