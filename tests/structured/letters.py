"""A vocabulary of single characters and a few longer tokens, and models that babble in it."""

import random
import string
import zlib
from itertools import accumulate

import torch

from tests.support.script import Script, scripted

MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "<|python_tag|>"]
# Several cross a boundary in JSON, as a real tokenizer's do.
LONGER = ['{"', '": ', '", "', '"}', '"]', "true", "false", "null", "ab", "12", "é", "\\n"]
WORDS = ["<end>", *string.printable[:95], "\n", *LONGER, *MARKERS]
END, PROMPT = 0, [1]


def ids_of(*words):
    return [WORDS.index(each) for each in words]


def babbling(seed):
    """It leans to what closes a value, so that answers end."""
    closes = torch.tensor([4.0 * (each[0] in '"]},' or each == "<end>") for each in WORDS])

    def logits(context):
        noise = torch.Generator().manual_seed(zlib.crc32(bytes([seed, *context])))
        return torch.randn(len(WORDS), generator=noise) * 1.5 + closes

    return logits


def wishing(*words):
    """After PROMPT it would say these words, and then end."""
    starts = accumulate(map(len, words), initial=0)
    wishes, text = dict(zip(starts, [*ids_of(*words), END], strict=True)), "".join(words)

    def logits(context):
        """It goes by the text so far, which a grammar may have cut into other tokens."""
        at = min(len(text), sum(len(WORDS[each]) for each in context[1:]))
        wish = wishes[at] if at in wishes else WORDS.index(text[at])
        return babbling(0)(context) + 30 * (torch.arange(len(WORDS)) == wish)

    return logits


def lettered(draft=None, target=None, **arguments):
    draft, target = (
        each if isinstance(each, Script) else Script(each, pages=2048, context=1024)
        for each in (draft or babbling(1), target or babbling(2))
    )
    return scripted(draft, target, WORDS, eos=[END], **arguments)


def guided(kind, guide=""):
    return {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}


def random_schema(chance: random.Random, depth=2):
    leaves = [
        {"type": "string", "maxLength": 6},
        {"type": "string", "pattern": "^[a-c]{2}-[0-9]{1,3}$"},
        {"type": "integer", "minimum": -20, "maximum": chance.randrange(300)},
        {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": 7},
        {"type": ["boolean", "null"]},
        {"enum": ["red", 'say "é"', 3, None]},
        {"const": {"a": [1]}},
    ]
    if not depth:
        return chance.choice(leaves)
    inner = [random_schema(chance, chance.randrange(depth)) for _ in range(3)]
    fields = dict(zip(["name", "a b", "é"], inner, strict=True))
    required = chance.sample(list(fields), chance.randrange(1, 4))
    return chance.choice(
        [
            {"type": "array", "items": inner[0], "minItems": 1, "maxItems": 3},
            {"type": "array", "prefixItems": inner[:2], "items": False},
            {"anyOf": inner},
            {
                "type": "object",
                "properties": fields,
                "required": required,
                "additionalProperties": False,
            },
        ]
    )
