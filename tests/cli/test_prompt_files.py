"""Prompt files that are tables or JSON arrays."""

import json

import pytest

from autodeploy import OptionError
from autodeploy.cli.prompt_file import read_prompts


@pytest.fixture
def read(tmp_path):
    def read(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return [entry.labels | {"prompt": entry.prompt} for entry in read_prompts(str(tmp_path / name))]

    return read


@pytest.mark.parametrize(
    ("name", "delimiter", "encoding"),
    [
        ("in.csv", ",", "utf-8"),
        ("IN.CSV", ";", "utf-8-sig"),
        ("in.csv", ", ", "utf-8"),
        ("in.Tsv", "\t", "utf-8"),
        ("in.txt", "\t", "utf-16"),
        ("no-suffix", ",", "utf-8"),
    ],
)
def test_a_table_gives_its_prompt_column(read, name, delimiter, encoding):
    rows = ["", "ID|Prompt", '007|"Say ""café"",\r\n\r\nthen; stop"', "|", "b|Hi ", ""]
    assert read(name, "\r\n".join(rows).replace("|", delimiter), encoding) == [
        {"line": 3, "id": "007", "prompt": 'Say "café",\n\nthen; stop'},
        {"line": 7, "id": "b", "prompt": "Hi "},
    ]


def test_a_table_of_one_column_with_a_long_prompt(read):
    long = " word" * 100_000
    assert read("in.csv", f"prompt\n{long}") == [{"line": 2, "prompt": long}]
    assert read("in.tsv", "prompt\na, b") == [{"line": 2, "prompt": "a, b"}]


def test_columns_that_are_not_read_are_named(read, caplog):
    assert read("in.csv", ",prompt,max_tokens\n0,a,5") == [{"line": 2, "prompt": "a"}]
    assert "and not 'max_tokens'." in caplog.text


@pytest.mark.parametrize(
    ("name", "lines"),
    [("in.txt", ["id,prompt", "1,a"]), ("in", ["prompt", "a"]), ("in", ["[INST] a", "[1] b"]), ("in.TXT", ['["a"]'])],
)
def test_text_stays_text(read, name, lines):
    assert [record["prompt"] for record in read(name, "\n".join(lines))] == lines


@pytest.mark.parametrize("name", ["in.json", "IN.JSON", "in.jsonl", "no-suffix"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_gives_its_items(read, name, indent):
    assert read(name, json.dumps([{"id": 7, "prompt": "a"}, "b", [1, 2]], indent=indent)) == [
        {"line": 1, "id": 7, "prompt": {"prompt": "a"}},
        {"line": 2, "prompt": "b"},
        {"line": 3, "prompt": [1, 2]},
    ]


@pytest.mark.parametrize(
    ("text", "prompts"),
    [("[1, 2]\n", [[1, 2]]), ("[1, 2]\n[3]", [[1, 2], [3]]), ('{\n "prompt": "a"\n}', [{"prompt": "a"}])],
)
def test_token_ids_and_a_single_object_are_no_array_of_prompts(read, text, prompts):
    assert [record["prompt"] for record in read("in.json", text)] == prompts


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("in.csv", "id,question\n1,a", r"line 1: .*column 'prompt'.*\['id', 'question'\]"),
        ("in.csv", "My prompts\nid,prompt\n1,a", "line 1: the first row must name"),
        ("in.csv", "prompt,Prompt\na,b", "several columns are named 'prompt'"),
        ("in.csv", "id,prompt\n1,a\n2,Hello, world", "line 3: the cells do not fit"),
        ("in.csv", "id,prompt,,\n1,Hello, world,", "line 2: the cells do not fit"),
        ("in.csv", "prompt,id\nTwo\nlines,1", "line 2: the cells do not fit"),
        ("in.csv", 'id,prompt\n1,"a\n2,b', "line 2: the quotes are wrong"),
        ("in.tsv", 'id\tprompt\n1\t"Hi" he said', "line 2: the quotes are wrong"),
        ("in.csv", "id,prompt\n1,", "line 2: the prompt is empty"),
        ("in.csv", "id,prompt\n", "holds no prompt"),
        ("in.csv", ",,\n", "must name a column"),
        ("in.json", "[]", "holds no prompt"),
        ("in.json", '[\n"a",\n"b"\n"c"]', "line 4: Expecting"),
        ("in.json", "[" * 100_000, "line 1"),
    ],
    ids=lambda value: value[:20],
)
def test_an_ambiguous_file_names_the_cause(read, name, text, reason):
    with pytest.raises(OptionError, match=reason):
        read(name, text)
