"""The forms of a batch's input, as far as they are read without a model."""

import json
import random
import tracemalloc

import pytest

from autodeploy import OptionError
from autodeploy.cli.batch import csv_file, json_file
from autodeploy.cli.batch.input_file import open_input
from autodeploy.cli.commands import build_parser
from autodeploy.cli.generate import GenerateTask


def entries_of(path, *flags):
    task = GenerateTask(build_parser().parse_args(["generate", "model", "-i", str(path), *flags]))
    with open_input(str(path), task.prompt_column, task.known_columns) as rows:
        yield from map(task.entry, rows)


@pytest.fixture
def entries(tmp_path):
    def entries(name, text, *flags, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding) if isinstance(text, str) else text)
        return list(entries_of(tmp_path / name, *flags))

    return entries


@pytest.fixture
def read(entries):
    def read(*arguments, **options):
        found = entries(*arguments, **options)
        assert [entry.problem for entry in found if entry.problem] == []
        return [entry.head for entry in found]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_lines_of_text_as_people_save_them(read, encoding, newline):
    text = newline.join(["café ", "", "  ", "{x}", ""])
    assert read("prompts", text, encoding=encoding) == [{"line": 1, "prompt": "café "}, {"line": 4, "prompt": "{x}"}]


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
    assert read(name, "\r\n".join(rows).replace("|", delimiter), encoding=encoding) == [
        {"line": 3, "id": "007", "prompt": 'Say "café",\n\nthen; stop'},
        {"line": 7, "id": "b", "prompt": "Hi "},
    ]


@pytest.mark.parametrize("above", ["sep=;", ";;"])
def test_what_a_spreadsheet_puts_around_a_table_is_skipped(read, above):
    assert read("in.csv", f"{above}\n;prompt;\n;a;\n;;") == [{"line": 3, "prompt": "a"}]


def test_a_table_of_one_column_with_a_long_prompt(read):
    long = " word" * 100_000
    assert read("in.csv", f"prompt\n{long}") == [{"line": 2, "prompt": long}]
    assert read("in.tsv", "prompt\na, b") == [{"line": 2, "prompt": "a, b"}]


def test_every_other_column_passes_through_under_a_name_of_its_own(read):
    (head,) = read("in.csv", ",Note,prompt,Note,text,input_text,line,tools\n0,a,b,c,d,e,f,g")
    names = ["line", "column_1", "Note", "prompt", "Note_4", "input_input_text", "input_text", "input_line", "tools"]
    assert list(head.items()) == list(zip(names, [2, "0", *"abcdefg"], strict=True))
    (head,) = read("in.jsonl", '{"prompt": "a", "error": [1], "id": NaN}')
    assert head == {"line": 1, "input_error": [1], "id": None, "prompt": {"prompt": "a"}}


@pytest.mark.parametrize(
    ("name", "text"), [("in.csv", "prompt;my review\nx;a"), ("in.jsonl", '{"prompt": "x", "My review": "a"}')]
)
def test_another_column_can_hold_the_prompts(entries, name, text):
    (entry,) = entries(name, text, "--prompt-column", "My review")
    assert (entry.request[0], entry.head["My review"], entry.head["prompt"]) == ("a", "a", "x")


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        ("Max tokens", " 16 ", 16),
        ("max_tokens", "16.0", 16),
        ("max_tokens", " ", 128),
        ("TEMPERATURE", "0,7", 0.7),
        ("top-p", "1E-01", 0.1),
        ("seed", "12345678901234567", 12345678901234567),
        ("ignore_eos", "TRUE", True),
        ("stop", " ", " "),
        ("stop", "[END]", "[END]"),
        ("stop", '["a", "\\n"]', ["a", "\n"]),
        ("stop_token_ids", "7", [7]),
    ],
)
def test_a_cell_sets_an_option(entries, column, cell, value):
    (entry,) = entries("in.tsv", f"prompt\t{column}\na\t{cell}")
    assert getattr(entry.request[1], column.lower().replace(" ", "_").replace("-", "_")) == value


@pytest.mark.parametrize(
    ("name", "lines"),
    [("in.txt", ["id,prompt", "1,a"]), ("in", ["prompt", "a"]), ("in", ["[INST] a", "[1] b"]), ("in.TXT", ['["a"]'])],
)
def test_text_stays_text(read, name, lines):
    assert [record["prompt"] for record in read(name, "\n".join(lines))] == lines


def test_json_lines_are_known_by_their_first_line(read):
    assert [record["prompt"] for record in read("prompts", '\n{ "prompt": "a" }\n"b"')] == [{"prompt": "a"}, "b"]


@pytest.mark.parametrize("name", ["in.json", "IN.JSON", "in.jsonl", "no-suffix"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_gives_its_items(read, name, indent):
    assert read(name, json.dumps([{"id": 7, "prompt": "a"}, "b", [1, 2]], indent=indent)) == [
        {"line": 1, "id": 7, "prompt": {"prompt": "a"}},
        {"line": 2, "prompt": "b"},
        {"line": 3, "prompt": [1, 2]},
    ]


def test_an_array_reads_the_same_wherever_it_is_cut(monkeypatch):
    monkeypatch.setattr(json_file, "_MIN_READ", 1)
    items = ['a\\"],', 12345, -1.5e-30, True, None, {"b": [1, {}], "c": "é"}, [], 7]
    generator = random.Random(0)
    for indent in (None, 1) * 50:
        text = json.dumps(items, indent=indent)
        cuts = [0, *sorted(generator.sample(range(1, len(text)), 30)), len(text)]
        pieces = map(text.__getitem__, map(slice, cuts, cuts[1:]))
        assert [row.value for row in json_file.read_document("in", text, pieces)] == items


@pytest.mark.parametrize(
    ("text", "prompts"),
    [("[1, 2]\n", [[1, 2]]), ("[1, 2]\n[3]", [[1, 2], [3]]), ('{\n "prompt": "a"\n}', [{"prompt": "a"}])],
)
def test_token_ids_and_a_single_object_are_no_array_of_prompts(read, text, prompts):
    assert [record["prompt"] for record in read("in.json", text)] == prompts


@pytest.mark.parametrize(
    ("name", "row", "reason"),
    [
        ("in.csv", "Hello, world,1", "the cells do not fit"),
        ("in.csv", "Hello", "the cells do not fit"),
        ("in.csv", " ,1", "the prompt is empty"),
        ("in.csv", "a,1.000", "max_tokens must be a whole number without separators, not '1.000'"),
        ("in.csv", "a,1.2E+15", "max_tokens must be a whole number"),
        ("in.csv", "a,0", "max_tokens must be an integer of at least 1"),
        ("in.jsonl", '{"prompt": }', "Expecting value at column 12"),
        ("in.jsonl", "[" * 100_000, "recursion"),
        ("in.jsonl", '{"question": "a"}', "no 'prompt' among ['question']"),
        ("in.jsonl", '{"prompt": "a", "n": 2}', "a row cannot set 'n'"),
        ("in.jsonl", '{"prompt": "a", "maxTokens": 2}', "a row cannot set 'maxTokens'. Use max_tokens."),
        ("in.jsonl", '{"prompt": "a", "Temperature": 0}', "Use temperature."),
        ("in.jsonl", '{"prompt": "a", "stopSequences": ["."]}', "Use stop."),
        ("in.jsonl", '{"prompt": "a", "response_format": {}}', "Use json_schema"),
        ("in.jsonl", '{"prompt": "a", "json_schema": "{"}', "json_schema must be valid JSON"),
        ("in.jsonl", '{"prompt_token_ids": [1], "system": "a"}', "a system message goes with"),
        ("in.jsonl", '{"custom_id": "a", "body": {}}', "run-batch"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_leaves_its_neighbours_alone(entries, name, row, reason):
    lines = ["prompt,max_tokens", "a,1", row, "b,1"] if name == "in.csv" else ["", '"a"', row, '"b"']
    first, bad, last = entries(name, "\n".join(lines))
    assert (first.request[0], last.request[0], bad.head["line"]) == ("a", "b", 3)
    assert reason in bad.problem


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("in.csv", "id,question\n1,a", r"line 1: .*column 'prompt'.*\['id', 'question'\]"),
        ("in.csv", "My prompts\nid,prompt\n1,a", "line 1: the first row must name"),
        ("in.csv", "prompt,Prompt\na,b", "several columns are named 'prompt'"),
        ("in.csv", 'id,prompt\n1,"a\n2,b', "line 2: the quotes are wrong"),
        ("in.csv", 'prompt\n"Say "hi"\nand stop"', "line 2: the quotes are wrong"),
        ("in.csv", 'id,prompt\n1,"A 5" screen\nis small, I think"', "line 2: the quotes are wrong"),
        ("in.csv", 'prompt\n"a\nb"\n\n"Hi" he said', "line 5: the quotes are wrong"),
        ("in.csv", ",,\n", "must name a column"),
        ("in.json", '[\n"a",\n"b"\n"c"]', "line 4: Expecting"),
        ("in.json", '["a",]', "line 1: Expecting value"),
        ("in.json", '["a"] "b"', "line 1: Extra data"),
        ("in.json", "[" * 100_000, "line 1"),
        ("in.jsonl", b'"a"\n"caf\xe9"', "line 2.*UTF-8"),
        ("in.jsonl", b'\xef\xbb\xbf"a"\r\xe9', "line 2.*UTF-8"),
        ("in.jsonl", '"a"\r\n"\u010a"\r\n"b"'.encode("utf-16")[:-1], "line 3.*not utf-16"),
        ("in.txt", b"a\n" * 50_000 + b"\xe9", "line 50001.*UTF-8"),
        ("in.csv", b"PK\x03\x04\x14", "workbook"),
        ("in.jsonl.gz", b"\x1f\x8b\x08", "compressed"),
        ("in.parquet", "prompt\na", "cannot be read as Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_whose_rows_cannot_be_told_names_the_cause(entries, name, text, reason):
    with pytest.raises(OptionError, match=reason):
        entries(name, text)


def test_a_quote_that_is_never_closed_stops_at_the_limit(entries, monkeypatch):
    monkeypatch.setattr(csv_file, "MAX_CELL_LENGTH", 200_000)
    with pytest.raises(OptionError, match="line 2: a cell has over 200,000 characters"):
        entries("in.csv", 'prompt\n"a\n' + "bbb\n" * 60_000)


def test_a_file_that_changes_meanwhile_stops_the_run(tmp_path):
    (path := tmp_path / "in.txt").write_text("a\nb\n")
    rows = entries_of(path)
    next(rows)
    path.write_text("c\n")
    with pytest.raises(OptionError, match="has changed"):
        next(rows)


@pytest.mark.parametrize("name", ["in.txt", "in.csv", "in.jsonl", "in.json"])
def test_a_file_is_never_all_in_memory(tmp_path, name):
    rows = ['"' + "a" * 10_000 + '"'] * 800
    texts = {"in.csv": "\n".join(["prompt", *rows]), "in.json": f"[{','.join(rows)}]"}
    (tmp_path / name).write_text(texts.get(name, "\n".join(rows)))
    tracemalloc.start()
    try:
        assert sum(not entry.problem for entry in entries_of(tmp_path / name)) == len(rows)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / name).stat().st_size / 4
