import gzip
import json

import pytest

from draftgate.base.dialogues import Dialogue, read_dialogues
from draftgate.base.errors import SetupError

PROMPTS = ["Café; or tea, then?", "Why"]
LINES = '{"question": "Café; or tea, then?"}\n{"question": "Why"}\n'


def read_prompts(path, column=None):
    return [each.question for each in read_dialogues(path, column)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        (
            "a.JSONL",
            LINES.replace("\n", "\r\n\r\n").replace("question", "Question").encode("utf-8-sig"),
        ),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.json", '[{"turns": ["Café; or tea, then?"]}, "Why"]'.encode()),
        ("a.txt", "Café; or tea, then?\r\n\r\n Why ".encode()),
        ("a.csv", 'id,prompt\n1,"Café; or tea, then?"\n2,Why\n'.encode()),
        ("a.csv", 'My prompts;\n;\nID; Prompt \n1;"Café; or tea, then?"\n;\n2;Why'.encode()),
        ("a.csv", 'Export,\nID,Customer Message\n1,"Café; or tea, then?"\n2,Why'.encode()),
        ("a.csv", "Tickets\nCustomer Message\nCafé; or tea, then?\n\nWhy\n".encode()),
        (
            "a.csv",
            'Type,Conversation,User Message\nquestion,c1,"Café; or tea, then?"\ntask,c2,Why'.encode(),
        ),
        ("a.csv", "```csv\nprompt\nCafé; or tea, then?\nWhy\n```\n".encode()),
        ("a.jsonl", LINES.replace("{", '{"request": {"id": 7}, "prompt": {}, ').encode()),
        ("a.tsv", "prompt\tid\nCafé; or tea, then?\t1\nWhy\t2\n".encode()),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_prompts(tmp_path / name) == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n", "has no rows"),
        ("a.txt", "Café", "not UTF-8 at byte 3"),
        ("a.jsonl", '{"question": "a"}\n{"question": ', "line 2 is not valid JSON"),
        ("a.jsonl", '{"title": "a"}', "line 1 has no field .* among \\[.title.\\]"),
        ("a.jsonl", '{"prompt": 3}', "must be text"),
        ("a.csv", 'id,prompt\n1,"tea\n2,then\n', "line 2 opens a quote that is never closed"),
        ("a.csv", "a,b\n1,2", r"has no column named prompt.*it has \[.a., .b.\].*--prompt-column"),
        ("a.csv", "user message,bot message\n1,2", "among .*user message.*bot message"),
        ("a.jsonl", '{"messages": [{"role": "system", "content": "a"}]}', "no turn of the user's"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"image_url": 1}]}]}', "an image"),
        ("a.csv", "id,prompt\n1,tea, then", "line 2 has more cells than the header"),
    ],
)
def test_refusals_name_the_place(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, "cp1252")
    with pytest.raises(SetupError, match=message):
        read_prompts(tmp_path / name)


def test_one_column_is_read_as_typed(tmp_path):
    rows = 'prompt\nWrite a poem, please\n"Hello" he said.\n"Two\nlines, ""quoted"""\n"Open\n'
    (path := tmp_path / "a.csv").write_text(rows)
    assert read_prompts(path) == [
        "Write a poem, please",
        '"Hello" he said.',
        'Two\nlines, "quoted"',
        '"Open',
    ]


def test_a_corrupt_archive_is_named(tmp_path):
    packed = gzip.compress(LINES.encode())
    (path := tmp_path / "a.jsonl.gz").write_bytes(packed[:10] + b"\xff" * 8 + packed[18:])
    with pytest.raises(SetupError, match=r"cannot read .*a\.jsonl\.gz"):
        read_prompts(path)


def test_alpaca_and_a_responses_body(tmp_path):
    (path := tmp_path / "a.json").write_text(
        json.dumps({"instruction": "Add", "input": "1, 2"}, indent=1)
    )
    assert read_prompts(path) == ["Add\n\n1, 2"]
    call = {"type": "function_call", "name": "f", "arguments": "{}"}
    items = [
        {"role": "user", "content": "Hi"},
        call,
        {"type": "function_call_output", "output": "3"},
    ]
    path.write_text(json.dumps({"text": {"format": {}}, "input": items}))
    assert [each["role"] for each in read_dialogues(path)[0].messages] == [
        "user",
        "assistant",
        "tool",
    ]


def test_a_column_can_be_named(tmp_path):
    (path := tmp_path / "a.csv").write_text("text;What They Wrote\nno;yes")
    assert read_prompts(path, "What they wrote") == ["yes"]


TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "And?")]
CHAT = [{"role": role, "content": content} for role, content in TURNS]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
BODY = {"model": "m", "messages": CHAT, "tools": TOOLS}
SHARED = [
    {"from": who, "value": said}
    for who, (_, said) in zip(["human", "gpt"] * 2, [*TURNS[1:], (0, "No")], strict=True)
]


@pytest.mark.parametrize(
    "line",
    [
        BODY,
        BODY | {"messages": [*CHAT, {"role": "assistant", "content": None, "tool_calls": [{}]}]},
        BODY
        | {
            "messages": [
                each | {"content": [{"type": "text", "text": each["content"]}]} for each in CHAT
            ]
        },
        {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": BODY},
        {"system": "Be brief.", "conversations": SHARED, "tools": json.dumps(TOOLS)},
        {"prompt": "Hi", "Messages": json.dumps(CHAT), "tools": TOOLS},
    ],
)
def test_chat_logs_keep_their_history_and_tools(tmp_path, line):
    (path := tmp_path / "log.jsonl").write_text(json.dumps(line))
    assert read_dialogues(path) == [Dialogue(CHAT, TOOLS)]


def test_every_turn_and_the_system_text_are_used(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(
        '{"turns": ["Hi", "[]"], "system": "Be brief."}\n{"prompt": "[]"}'
    )
    assert read_dialogues(path) == [Dialogue.asking("Hi\n\n[]", "Be brief."), Dialogue.asking("[]")]
