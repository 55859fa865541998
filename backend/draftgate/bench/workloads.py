"""The prompts that `bench` times, which are built in or read from a file."""

import json
from pathlib import Path

from draftgate.base.dialogues import Dialogue, dialogue_in, read_prompt_records
from draftgate.base.errors import SetupError, quoted

FIRST_TOKEN = "first-token"  # generates one token after a prompt of --context tokens
LONG_CONTEXT, LONG_TOKENS = "long-context", 8000  # a chat question that ends an 8,000-token prompt
EXTRACTION = "extraction"  # its answers follow a JSON Schema

_CHAT = [
    "I have just moved to a new city and know nobody. How do I make friends?",
    "What should I cook tonight? I have eggs, rice and a few vegetables.",
    "Why do cats purr?",
    "I have a job interview tomorrow and I am nervous. Any advice?",
    "Tell me a short story about a lighthouse keeper.",
    "Is it better to rent or to buy a home?",
    "Plan a relaxed weekend in Lisbon for me.",
    "How would you explain inflation to a twelve-year-old?",
]
_EDITING = [
    "Correct the spelling, and change nothing else:\n\nThe comittee met on Monday to discuss the "
    "new libary. Most members agreed that the building should open before the summer, although the "
    "roof still needs repairs. The treasurer reported that donations were higher than expected, and "
    "that the remaining money will be spent on childrens books and two new computers.",
    "Rename the variable `res` to `totals`, and give the whole function:\n\n```python\n"
    "def sum_by_customer(orders):\n    res = {}\n    for order in orders:\n"
    '        if order["status"] == "cancelled":\n            continue\n'
    '        name = order["customer"]\n        res[name] = res.get(name, 0) + order["amount"]\n'
    "    return res\n```",
    "Rewrite this email with Thursday in place of Tuesday:\n\nDear Ms Okafor,\n\nThank you for your "
    "order. Our driver will deliver the shelves on Tuesday between nine and twelve. Please make sure "
    "that somebody is at home to sign for them. If Tuesday does not suit you, reply to this message "
    "and we will find another day.\n\nKind regards,\nThe delivery team",
    "Add type hints to this function:\n\n```python\ndef moving_average(values, window):\n"
    '    if window < 1:\n        raise ValueError("window must be positive")\n    averages = []\n'
    "    for start in range(len(values) - window + 1):\n"
    "        averages.append(sum(values[start : start + window]) / window)\n    return averages\n```",
    "Fix the grammar of this paragraph:\n\nLast year me and my brother goes to the mountains for a "
    "week. We stayed in a small cabin near the lake, and every morning we walked to the village to "
    "buy bread. The weather were cold but sunny. On the last day we climbed the highest peak, and "
    "from the top we could see all the way to the sea.",
    "Change the port to 9090 in this JSON, and give all of it back:\n\n```json\n{\n"
    '  "name": "inventory",\n  "host": "localhost",\n  "port": 8080,\n  "timeout_seconds": 30,\n'
    '  "retries": 3,\n  "log_level": "warning",\n  "features": ["search", "export", "audit"]\n}\n```',
    "Put this notice in the past tense:\n\nThe museum opens at ten and closes at six. Visitors leave "
    "their bags in the cloakroom on the ground floor. A guide leads a free tour of the main gallery "
    "every hour, and the cafe on the terrace serves lunch until three. Children under twelve enter "
    "without a ticket, and students pay half of the usual price.",
    "Change this query to return the top 20 rows:\n\n```sql\nSELECT customers.name, "
    "SUM(orders.amount) AS total\nFROM customers\nJOIN orders ON orders.customer_id = customers.id\n"
    "WHERE orders.status = 'paid'\nGROUP BY customers.name\nORDER BY total DESC\nLIMIT 10;\n```",
]
_ORDERS = [
    "Hello, Maria Lindqvist here. Could you send 3 oak bookshelves to Uppsala? It is not urgent. "
    "You can reach me at maria.lindqvist@example.com.",
    "This is Tunde Bakare (tunde@example.org). Our office in Manchester needs 12 standing desks as "
    "soon as you possibly can, as the new team starts on Monday.",
    "I would like to order 2 cast iron pans for my flat in Lyon, whenever it suits you. Thanks, "
    "Claire Dubois, c.dubois@example.com",
    "URGENT: the clinic in Denver has run out. Please ship 40 boxes of nitrile gloves today. "
    "Contact: Samuel Ortiz, purchasing@example.net",
    "Good morning. My name is Hana Sato and I live in Kyoto. Please send me 1 electric kettle, no "
    "hurry. Write to hana.sato@example.com if it is out of stock.",
    "From: Piotr Nowak <piotr.nowak@example.org>. We need 6 winter tyres at the garage in Gdansk "
    "before the snow comes tomorrow, so please be quick.",
    "Hi! Aisha Rahman from the school library in Leeds. Next term we would like 25 reading lamps. "
    "My address is library@example.com.",
    "Please rush 8 folding chairs to Porto for a wedding this weekend. The order is for Miguel "
    "Santos, whose email is miguel.santos@example.net.",
]
_ORDER_FIELDS = {
    **dict.fromkeys(["customer_name", "email_address", "delivery_city", "product"], "string"),
    "quantity": "integer",
    "is_urgent": "boolean",
}
_ORDER = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in _ORDER_FIELDS.items()},
    "required": list(_ORDER_FIELDS),
    "additionalProperties": False,
}
BUILT_IN = {
    "chat": _CHAT,
    "editing": _EDITING,
    EXTRACTION: [f"Give this order as JSON:\n\n{each}" for each in _ORDERS],
    FIRST_TOKEN: _CHAT + _EDITING,
    LONG_CONTEXT: _CHAT,
}
_ORDER_GUIDE = {
    "guided_decoding_guide_type": "json_schema",
    "guided_decoding_guide": json.dumps(_ORDER),
}


def guide_of(prompts: list[Dialogue]) -> dict[str, str]:
    """Return the grammar settings for a workload's answers. Only `extraction` has any."""
    return _ORDER_GUIDE if [each.question for each in prompts] == BUILT_IN[EXTRACTION] else {}


def read_workloads(
    specs: list[str], by_category: bool, column: str | None = None
) -> dict[str, list[Dialogue]]:
    """Return each workload's prompts, by name. A spec is a built-in name, FILE or NAME=FILE."""
    workloads: dict[str, list[Dialogue]] = {}
    for spec in specs:
        found = _read(spec, by_category, column)
        if twice := workloads.keys() & found.keys():
            raise SetupError(f"two workloads are named {quoted(min(twice))}; give one as NAME=FILE")
        workloads |= found
    return workloads


def _read(spec: str, by_category: bool, column: str | None = None) -> dict[str, list[Dialogue]]:
    if (name := spec.strip().lower()) in BUILT_IN:
        return {name: list(map(Dialogue.asking, BUILT_IN[name]))}
    name, _, file = ("", "", spec) if Path(spec).exists() else spec.partition("=")
    if not file:
        names = ", ".join(BUILT_IN)
        raise SetupError(
            f"--workload must be {names}, a FILE, or NAME=FILE as in gsm8k=test.jsonl; "
            f"got {quoted(spec, 200)}"
        )
    groups: dict[str, list[Dialogue]] = {}
    for record in read_prompt_records(Path(file), column):
        group = str(record.get(["category"])).strip().lower() if by_category else name
        groups.setdefault(group or Path(file).stem, []).append(dialogue_in(record, column))
    return groups
