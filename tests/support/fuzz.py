"""Seeded damage to good inputs. $DRAFTGATE_FUZZ is how many times the usual number of cases to run."""

import copy
import os
from random import Random

ODD_VALUES = [
    *(
        None,
        True,
        False,
        0,
        -1,
        1,
        3,
        0.5,
        -0.0,
        1e308,
        float("nan"),
        float("inf"),
        2**31,
        2**64,
        10**400,
    ),
    *(
        "",
        " ",
        "a",
        "0",
        "nan",
        "[",
        "{}",
        "[]",
        '[""]',
        "\0",
        "\ud800",
        "é😀",
        "²",
        "a" * 300,
        "{{ 1 }}",
    ),
    *([], {}, [[]], [None], [{}], {"": None}, {"type": []}, {"a": {"b": 1}}, [1, "a"], ["a"], [-1]),
]
ODD_BYTES = [
    b"\0",
    b"\xff",
    b"\xef\xbb\xbf",
    b"\r",
    b"\n",
    b'"',
    b"\\",
    b",",
    b";",
    b"[" * 1100,
    b"9" * 5000,
]


def chances(count, name):
    """A failing case is run again by its seed alone, which is printed."""
    for index in range(count * int(os.environ.get("DRAFTGATE_FUZZ", 1))):
        print(f"seed: {name} {index}")
        yield Random(f"{name} {index}")


def _places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from _places(value[key])


def damaged(value, chance, names=(), values=ODD_VALUES):
    """A copy in which parts are dropped, replaced or swapped, or one of `names` is added."""
    value = copy.deepcopy(value)
    for _ in range(chance.randint(1, 2)):
        places, odd, action = (
            list(_places(value)),
            copy.deepcopy(chance.choice(values)),
            chance.random(),
        )
        if not places:
            break
        (holder, key), (other, other_key) = chance.choice(places), chance.choice(places)
        if action < 0.25 and names:
            value[chance.choice(sorted(names))] = odd
        elif action < 0.4:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(other[other_key]) if action < 0.5 else odd
    return value


def garbled(content, chance):
    for _ in range(chance.randint(1, 3)):
        start = chance.randint(0, len(content))
        end = start + chance.choice([0, 1, 5, len(content)])
        insert = chance.choice(
            [b"", chance.randbytes(1), chance.choice(ODD_BYTES), content[:start][-9:]]
        )
        content = content[:start] + insert + content[end:]
    return content
