import gzip

import pytest

from draftgate.base.datafiles import read_prompts
from draftgate.base.errors import SetupError

PROMPTS = ["Café; or tea, then?", "Why"]
LINES = '{"question": "Café; or tea, then?"}\n{"question": "Why"}\n'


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
        ("a.json", '[{"turns": ["Café; or tea, then?", "And?"]}, "Why"]'.encode()),
        ("a.txt", "Café; or tea, then?\r\n\r\n Why ".encode()),
        ("a.csv", 'id,prompt\n1,"Café; or tea, then?"\n2,Why\n'.encode()),
        ("a.csv", 'My prompts;\n;\nID; Prompt \n1;"Café; or tea, then?"\n;\n2;Why'.encode()),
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
        ("a.jsonl", '{"title": "a"}', "line 1 has no value for prompt or question"),
        ("a.jsonl", '{"prompt": 3}', "must be text"),
        ("a.csv", 'id,prompt\n1,"tea\n2,then\n', "line 2 opens a quote that is never closed"),
        ("a.csv", "a,b\n1,2", "has no column named prompt"),
        ("a.csv", "id,prompt\n1,tea, then", "line 2 has more cells than the header"),
    ],
)
def test_refusals_name_the_place(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, "cp1252")
    with pytest.raises(SetupError, match=message):
        read_prompts(tmp_path / name)
