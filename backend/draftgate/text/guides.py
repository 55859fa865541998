"""Builds one grammar from a request's guide and tools: an optional thought, then calls or the answer."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from draftgate.base.errors import RequestError, TooLongError, quoted
from draftgate.base.strict_json import parse_json
from draftgate.text.guide_limits import check_gbnf, check_lark, check_schemas
from draftgate.text.streaming import Vocabulary
from draftgate.text.tools import Tool, read_tools

GuideType = Literal["json", "json_schema", "regex", "ebnf_grammar"]
GUIDE = "guided_decoding_guide"

_STRICT_TOOL = re.compile(r'"strict"\s*:\s*true')
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = _ANY_OBJECT | {"additionalProperties": False}
# With one layout the grammar forces more tokens, and a model cannot loop on white space.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Free-form JSON allows line breaks, since a model that is denied one may write an empty key instead.
_FREE_LAYOUT = {"item_separator": ",", "key_separator": ":", "whitespace_pattern": r"[ \n]{1,40}"}
_ANYTHING = "/(?s:.*)/"


@dataclass(frozen=True)
class GuidedDecodingParams:
    kind: GuideType | None
    source: str
    tools: str  # a JSON list
    tool_choice: str  # auto, required, or a tool's name, bare or in OpenAI's object
    parallel_calls: bool

    @property
    def may_constrain(self) -> bool:
        """Whether a grammar may be needed. This is cheap, since it parses nothing."""
        limits_calls = self.tools and (not self.parallel_calls or _STRICT_TOOL.search(self.tools))
        return bool(self.kind or self.tool_choice != "auto" or limits_calls)

    @property
    def field(self) -> str:
        """The request field to name in an error about the grammar."""
        return GUIDE if self.kind and self.tool_choice == "auto" else "tools"

    def check_size(self, most: int) -> None:
        for name, text in ((GUIDE, self.source), ("tools", self.tools * self.may_constrain)):
            if (size := len(text.encode(errors="replace"))) > most:
                raise TooLongError(name, f"must be at most {most} bytes to be enforced; got {size}")

    def grammar(self, vocabulary: Vocabulary, answer_prefix: str) -> str:
        """Returns the grammar in llguidance's format. See `answer_prefix_of` for `answer_prefix`."""
        tools, lark = self._chosen_tools(), _Lark(vocabulary)
        optional = self.tool_choice == "auto"
        bodies = [lark.embedded("answer", self._answer())] if self.kind and optional else []
        if tools:
            check_schemas(
                "tools", [each.parameters for each in tools if each.strict or not optional]
            )
            schemas = {each.name: _arguments(each, optional) for each in tools}
            several = self.parallel_calls and self.tool_choice in ("auto", "required")
            bodies.append(lark.calls(schemas, several, after_text=optional and not self.kind))
        return lark.whole(answer_prefix, bodies or [_ANYTHING])

    def _chosen_tools(self) -> list[Tool]:
        tools, name = read_tools(self.tools), self.tool_choice
        if name != "auto" and not tools:
            raise RequestError("tool_choice", "needs tools")
        if name in ("auto", "required"):
            return tools
        if name.startswith("{"):
            choice = parse_json("tool_choice", name)
            function = choice.get("function", choice)
            name = str(function.get("name") if isinstance(function, dict) else function)
        if named := [each for each in tools if each.name == name]:
            return named
        raise RequestError(
            "tool_choice", f"must be auto, required or the name of a tool; got {quoted(name)}"
        )

    def _answer(self) -> dict[str, Any]:
        from llguidance import regex_to_lark

        if self.kind == "regex":
            return {"lark_grammar": f"start: /{regex_to_lark(self.source)}/"}
        if self.kind == "ebnf_grammar":
            return {"lark_grammar": _as_lark(self.source)}
        if self.kind == "json":
            return {"json_schema": _ANY_OBJECT | {"x-guidance": _FREE_LAYOUT}}
        schema = parse_json(GUIDE, self.source)
        if not isinstance(schema, dict):
            raise RequestError(GUIDE, "must be a JSON Schema, which is an object")
        check_schemas(GUIDE, [schema])
        return _json_grammar(schema)


def _as_lark(source: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

    # Drop blank lines first: this check takes quadratic time on them, and blocks every other thread.
    if is_lark_syntax("\n".join(filter(str.strip, source.split("\n")))):
        check_lark(GUIDE, source)
        return source
    check_gbnf(GUIDE, source)
    try:
        return gbnf_to_lark(source)
    except Exception as error:  # its parser has no error class of its own for most faults
        raise RequestError(GUIDE, f"is not a grammar: {quoted(str(error), 300)}") from None


def _arguments(tool: Tool, optional: bool) -> dict[str, Any]:
    """The grammar of a tool's arguments. Unless the tool is strict, unenforceable keywords are skipped."""
    from llguidance import LLMatcher

    if optional and not tool.strict:
        return _json_grammar(_ANY_OBJECT)
    own = _json_grammar(_ANY_OBJECT | (tool.parameters or _NO_ARGUMENTS), lenient=not tool.strict)
    if tool.strict:
        return own
    unfit = LLMatcher.validate_grammar(json.dumps({"grammars": [own]}))
    return _json_grammar(_ANY_OBJECT) if unfit else own


def _json_grammar(schema: dict[str, Any], lenient: bool = False) -> dict[str, Any]:
    own = schema.get("x-guidance")
    options = _LAYOUT | {"lenient": lenient} | (own if isinstance(own, dict) else {})
    return {"json_schema": schema | {"x-guidance": options}}


class _Lark:
    """Collects rules in llguidance's variant of Lark. Most methods return an expression for a rule."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._dialect, self._thinks = vocabulary.dialect, vocabulary.thinks
        self._tokens = {text: token for token, text in vocabulary.marker_tokens.items()}
        self._rules = [r"GAP: /[ \n]/", f"ANYTHING: {_ANYTHING}"]
        self._embedded: list[dict[str, Any]] = []

    def embedded(self, name: str, grammar: dict[str, Any]) -> str:
        self._embedded.append(grammar | {"name": name})
        return f"@{name}"

    def calls(self, schemas: dict[str, dict[str, Any]], several: bool, after_text: bool) -> str:
        dialect, several = self._dialect, several and not self._dialect.bare
        arguments = {
            name: self.embedded(f"tool{at}", each)
            for at, (name, each) in enumerate(schemas.items())
        }
        self._rules.append(f"calls: {self._after_opener(arguments, several)}")
        opener = self._marker(dialect.opener)
        more = f" (GAP? {opener} calls)*" if several else ""
        first = f"{opener}? calls" if dialect.bare else f"{opener} calls"
        if not after_text:
            return first + more
        # The lexer takes the longest match, so prose must not begin as a thought or a bare call does.
        prose = f"ANYTHING & ~({_literal(dialect.thinking[0])} ANYTHING)"
        self._rules.append(f"PROSE: {prose}" + (r' & ~(/\s*/ "{" ANYTHING)' * dialect.bare))
        lead = self._up_to("lead", "PROSE", dialect.opener)
        return f"PROSE | {lead} calls{more}" + (" | calls" * dialect.bare)

    def whole(self, answer_prefix: str, bodies: list[str]) -> str:
        begin, end = self._dialect.thinking
        thought, is_open = "", answer_prefix.rfind(begin) > answer_prefix.rfind(end)
        if self._thinks and (is_open or end not in answer_prefix):
            rest = f"{self._up_to('thought', 'ANYTHING', end)} GAP? GAP?"
            thought = rest if is_open else f"({self._marker(begin)} {rest})?"
        rules = "\n".join([f"start: {thought} ({' | '.join(bodies)})", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": rules}, *self._embedded]})

    def _after_opener(self, arguments: dict[str, str], several: bool) -> str:
        dialect = self._dialect
        if dialect.separators and dialect.separators[-1] in self._tokens:
            between = self._marker(dialect.separators[-1])
            return " | ".join(
                f"{_literal(name)} {between} {each}" for name, each in arguments.items()
            )
        # Split the literals as the JSON grammar does, or the lexer would commit to a call at the brace.
        heads = (
            ["{", '"name"', ": ", _literal(name), ", ", _literal(dialect.arguments), ": "]
            for name in arguments
        )
        calls = zip(
            (" ".join(map(_literal, each)) for each in heads), arguments.values(), strict=True
        )
        self._rules.append("call: " + " | ".join(f'{head} {each} "}}"' for head, each in calls))
        if dialect.bare:
            return "GAP? call"
        listed = '"[" call (", " call)* "]"' if several else '"[" call "]"'
        closer = f" GAP? {self._marker(dialect.closer)}" if dialect.closer else ""
        return f"GAP? (call | {listed}){closer}"

    def _up_to(self, name: str, text: str, marker: str) -> str:
        """An expression for `text` up to and including the first `marker`."""
        if marker in self._tokens:
            return f"{text}? {self._marker(marker)}"
        self._rules.append(f"{name}[lazy]: {text} {_literal(marker)}")
        return name

    def _marker(self, text: str) -> str:
        return f"<[{self._tokens[text]}]>" if text in self._tokens else _literal(text)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
