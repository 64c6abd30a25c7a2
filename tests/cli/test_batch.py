"""Batch jobs from the command line to their output."""

import csv
import datetime
import decimal
import json
import shlex
import sys
from contextlib import nullcontext

import pyarrow
import pyarrow.parquet
import pytest
from openai.types.chat import ChatCompletion

import autodeploy
from autodeploy import LLM, SamplingParams
from autodeploy.cli.batch import csv_file, progress, runner
from autodeploy.cli.batch.output import OutputFile
from autodeploy.cli.main import main
from tests.support import server
from tests.support.paths import EXAMPLES, ROOT

RESULTS = ["text", "finish_reason", "prompt_tokens", "completion_tokens", "error"]


@pytest.fixture(scope="module")
def model(checkpoint):
    with LLM(checkpoint, max_batch_size=2) as llm:
        yield llm


@pytest.fixture
def run(model, checkpoint, tmp_path, monkeypatch, capsys):
    """Runs a command in `tmp_path` on a model that has started already, and returns its standard error."""
    monkeypatch.setattr(autodeploy, "LLM", lambda **_: nullcontext(model))
    monkeypatch.setattr(model.input_processor, "allow_paths", True)
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        name, *flags = shlex.split(command)
        assert main([name, str(checkpoint), *flags]) == status, capsys.readouterr().err
        return capsys.readouterr().err

    return run


def write_lines(path, rows):
    path.write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_table(path, delimiter=","):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def answer(llm, prompt, **options):
    return llm.generate(prompt, SamplingParams(**options), use_tqdm=False).outputs[0].text


def chat(*texts):
    roles = ("system", "user")[-len(texts) :]
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]}


def test_each_form_gives_the_same_answers_with_the_options_of_each_row(run, model, tmp_path):
    unset = {"max_tokens": None, "temperature": None, "seed": None, "system": None}
    rows = [
        {"city": "Oslo", "prompt": "One"} | unset,
        {"city": "Rome", "prompt": "Two"} | unset | {"max_tokens": 7.0, "temperature": 0.9, "seed": 5},
        {"city": "Bern", "prompt": "Three"} | unset | {"system": "Be brief."},
    ]
    expected = [
        answer(model, "One", max_tokens=3),
        answer(model, "Two", max_tokens=7, temperature=0.9, seed=5),
        answer(model, chat("Be brief.", "Three"), max_tokens=3),
    ]
    write_lines(tmp_path / "in.jsonl", rows)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "in.parquet")
    with open(tmp_path / "in.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    for name in ("in.jsonl", "in.csv", "in.parquet"):
        printed = run(f"generate -i {name} -o out.jsonl --max-tokens 3")
        records = read_lines(tmp_path / "out.jsonl")
        assert [record["text"] for record in records] == expected
        assert [record["city"] for record in records] == ["Oslo", "Rome", "Bern"]
        assert "These columns set options: max_tokens, temperature, seed, system." in printed
        num_tokens = sum(record["prompt_tokens"] for record in records)
        assert "Ran 3 prompts in" in printed
        assert f"Tokens: {num_tokens} in" in printed
        assert ", 13 out" in printed
        assert "cut short: 3." in printed


def test_bad_rows_are_told_of_first_and_keep_their_place(run, model, tmp_path):
    write_lines(tmp_path / "in.jsonl", ['{"prompt": "a"', {"prompt": "b", "temprature": 1, "error": "old"}, [9999]])
    printed = run("generate -i in.jsonl -o out.jsonl --max-tokens 2", status=1)
    broken, good, invalid = read_lines(tmp_path / "out.jsonl")
    assert (broken["prompt"], good["text"]) == ('{"prompt": "a"', answer(model, "b", max_tokens=2))
    assert "Expecting" in broken["error"]
    assert "outside the vocabulary" in invalid["error"]
    assert "1 of 3 rows cannot run, and get an error. The first is 'in.jsonl', line 1: Expecting" in printed
    assert "'temprature' has no effect. Did you mean 'temperature'?" in printed
    assert "2 of 3 prompts failed" in printed


@pytest.mark.parametrize(
    ("command", "name", "text", "expected"),
    [
        ("generate", "in.jsonl", '{"id": 1, "prompt": "a", "temp": 1, "speed": 2}', "'temp', 'speed'"),
        ("generate", "in.csv", "prompt,tools,max_tokens\na,[],1", "'tools'"),
        ("generate --prompt-column text", "in.csv", "prompt,text\na,b", "'prompt'"),
        ("embed", "in.csv", "prompt,text,max_tokens\na,b,1", "'input_text', 'max_tokens'"),
    ],
)
def test_each_column_without_an_effect_is_named(run, tmp_path, command, name, text, expected):
    (tmp_path / name).write_text(text)
    assert f"These columns only pass through: {expected}.\n" in run(f"{command} -i {name} -o out.jsonl")


def test_an_unfinished_job_does_not_go_on_with_another_prompt_column(run, tmp_path, monkeypatch):
    (tmp_path / "in.csv").write_text("title,body\na,b\nc,d")
    command = "generate -i in.csv -o out.jsonl --max-tokens 1 --prompt-column"
    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "_finish", lambda _: None)
        run(f"{command} title")
    assert "differs in its options" in run(f"{command} body", status=1)
    assert "Ran 0 prompts" in run(f"{command} title")


def test_csv_output_holds_no_formula(run, model, tmp_path):
    dangerous = ["=1+1", "+1", "-1+A1", "@SUM(A1)", " =1", "\tx", "\rx", "\n=1", "＝1", "'=1"]
    harmless = ["-5", "-0,5", "007", 'a;=1,"b"\nc', "'a", "é"]
    write_lines(tmp_path / "in.jsonl", [{"prompt": cell, "=x": cell} for cell in dangerous + harmless])
    with server.saying(model, " =2"):
        run("generate -i in.jsonl -o out.csv")
        run("generate -i in.jsonl -o out.tsv")
    table = read_table(tmp_path / "out.csv")
    assert table == read_table(tmp_path / "out.tsv", "\t")
    assert list(table[0]) == ["line", "'=x", "prompt", *RESULTS]
    for column in ("'=x", "prompt"):
        assert [row[column] for row in table] == [f"'{cell}" for cell in dangerous] + harmless
    assert {row["text"] for row in table} == {"' =2"}
    assert (tmp_path / "out.csv").read_bytes().startswith(b'\xef\xbb\xbf"line",')
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.csv", "out.tsv"]


def test_a_table_that_could_not_be_written_needs_no_second_answers(run, model, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "in.csv").write_text("prompt\na\nb")
    (tmp_path / "out.csv").write_text("earlier")
    with monkeypatch.context() as patch, server.saying(model, "first"):
        patch.setattr(csv_file, "write", full_disk)
        assert "All results are in 'out.csv.part'" in run("generate -i in.csv -o out.csv", status=1)
    assert (tmp_path / "out.csv").read_text() == "earlier"
    assert "Ran 0 prompts" in run("generate -i in.csv -o out.csv")
    assert [row["text"] for row in read_table(tmp_path / "out.csv")] == ["first", "first"]


def test_parquet_columns_keep_their_types(run, model, tmp_path):
    columns = {
        "messages": [chat("Hi")["messages"], None],
        "text": pyarrow.array([1, None], pyarrow.int8()),
        "when": pyarrow.array([1, None], pyarrow.timestamp("ns")),
        "day": [datetime.date(2024, 2, 1), None],
        "price": [decimal.Decimal("1.10"), None],
        "blob": [b"\xff", None],
        "score": [float("inf"), 1.5],
    }
    source = pyarrow.table(columns)
    pyarrow.parquet.write_table(source, tmp_path / "in.parquet")
    for name in ("out.parquet", "out.jsonl"):
        run(f"generate -i in.parquet -o {name} --max-tokens 2", status=1)
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert table.select(range(1, 8)).equals(source.rename_columns({"text": "input_text"}))
    assert table["text"].to_pylist() == [answer(model, chat("Hi"), max_tokens=2), None]
    assert table["error"].is_valid().to_pylist() == [False, True]
    record = read_lines(tmp_path / "out.jsonl")[0]
    values = [record[name] for name in ("when", "day", "price", "blob", "score")]
    assert values == ["1970-01-01 00:00:00.000000001", "2024-02-01", "1.10", "/w==", None]


def test_embeddings_to_parquet(run, model, tmp_path):
    rows = [
        {"prompt": "a", "size": 1, "mixed": 1, "big": 2**60, "text": "kept"},
        {"prompt": "b", "size": 1.5, "mixed": "\ud800", "big": 1, "dimensions": 4},
    ]
    write_lines(tmp_path / "in.jsonl", rows)
    run("embed -i in.jsonl -o out.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert table.pop("embedding") == [model.embed("a").tolist(), model.embed("b", dimensions=4).tolist()]
    assert table == {
        "line": [1, 2],
        "size": [1, 1.5],
        "mixed": ["1", "\\ud800"],
        "big": [2**60, 1],
        "input_text": ["kept", None],
        "text": ["a", "b"],
        "dimensions": [None, 4],
        "error": [None, None],
    }


def test_a_row_may_have_a_schema_of_its_own(run, tmp_path):
    write_lines(tmp_path / "in.jsonl", [{"prompt": "a"}, {"prompt": "a", "json_schema": {"const": "own"}}])
    run("""generate -i in.jsonl -o out.jsonl --json-schema '{"const": "flag"}'""")
    assert [json.loads(record["text"]) for record in read_lines(tmp_path / "out.jsonl")] == ["flag", "own"]


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("generate -i empty.csv", "holds no prompt"),
        ("generate -i in.jsonl --prompt-column review", "No row can run. 'in.jsonl', line 1: there is no 'review'"),
        ("generate Hi --prompt-column review", "--prompt-column"),
        ("generate -i in.jsonl --json-schema '{'", "must be valid JSON"),
        ("""generate -i in.jsonl --json-schema '{"type": "word"}'""", "--json-schema: "),
        ("generate -i in.jsonl -o out.xlsx", "workbook"),
        ("generate -i in.csv -o in.csv", "would overwrite"),
        ("generate -i in.jsonl -o absent/out.csv", "Cannot write"),
        ("run-batch -i in.jsonl", "use autodeploy generate"),
        (f"run-batch -i {EXAMPLES}/batch/requests.jsonl -o out.csv", "no table"),
    ],
)
def test_a_mistake_gives_one_line_and_no_output(run, tmp_path, command, reason):
    files = {"empty.csv": "id,prompt\n", "in.csv": "prompt\na", "in.jsonl": '{"prompt": "a"}'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (line,) = run(command, status=1).splitlines()
    assert reason in line
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_parquet_without_pyarrow_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "autodeploy.cli.batch.parquet_file", raising=False)
    monkeypatch.delattr(autodeploy.cli.batch, "parquet_file", raising=False)
    assert "extra [parquet]" in run("generate Hi -o out.parquet", status=1)


def test_only_a_window_of_rows_runs_ahead_of_the_output(run, tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_text("a\n" * 100)
    num_written = []
    start = runner._start

    def watched(*arguments):
        num_written.append((tmp_path / "out.jsonl").read_bytes().count(b"\n"))
        return start(*arguments)

    monkeypatch.setattr(runner, "_start", watched)
    run("generate -i in.txt -o out.jsonl --max-tokens 1")
    assert max(number - written for number, written in enumerate(num_written)) == 2 * 16


def test_a_log_gets_the_time_that_is_left(monkeypatch, capsys):
    clock = iter([0, 10, 40])
    with monkeypatch.context() as patch:
        patch.setattr(progress, "monotonic", lambda: next(clock))
        with progress.Progress(total=10, num_earlier=2, is_shown=True) as shown:
            shown.add(progress.Usage())
            shown.add(progress.Usage())
    assert capsys.readouterr().err == "autodeploy: 4 of 10 prompts are done (40%). About 02:00 is left.\n"


def request(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "m", "temperature": 0} | body}


def test_openais_batch_format(run, model, tmp_path):
    hello = chat("Hi") | {"max_tokens": 4}
    rows = [
        request("chat", **hello, logprobs=True),
        request("responses", "/v1/responses", input="Hi", max_output_tokens=4),
        request("messages", "/v1/messages", **hello),
        request("range", **hello, top_p=2),
        request("long", **chat("a" * 9000)),
        request("stream", **hello, stream=True),
        request("admin", "/v1/load_lora_adapter"),
        '{"custom_id": "cut',
    ]
    write_lines(tmp_path / "in.jsonl", rows)
    printed = run("run-batch -i in.jsonl -o out.jsonl --served-model-name m", status=1)
    records = read_lines(tmp_path / "out.jsonl")
    assert [record["custom_id"] for record in records] == [*(row["custom_id"] for row in rows[:-1]), None]
    assert {tuple(record) for record in records} == {("id", "custom_id", "response", "error")}
    assert len({record["id"] for record in records}) == len(rows)

    bodies = [record["response"]["body"] for record in records[:3]]
    completion = ChatCompletion.model_validate(bodies[0])
    texts = [completion.choices[0].message.content, bodies[1]["output"][0]["content"][0]["text"]]
    assert [*texts, bodies[2]["content"][0]["text"]] == [answer(model, chat("Hi"), max_tokens=4)] * 3
    assert len(completion.choices[0].logprobs.content) == 4
    assert [record["error"] for record in records[:3]] == [None] * 3
    assert [record["response"] and record["response"]["status_code"] for record in records[3:]] == [
        400,
        400,
        *[None] * 3,
    ]
    reasons = ["top_p", "context_length_exceeded", "cannot stream", "the url must be", "Unterminated string"]
    assert all(reason in record["error"]["message"] for reason, record in zip(reasons, records[3:], strict=True))
    assert f"Tokens: {3 * completion.usage.prompt_tokens} in" in printed
    assert "cut short: 3." in printed
    assert "5 of 8 prompts failed" in printed


def test_openais_batch_goes_on_after_a_failure_of_the_engine(run, tmp_path, monkeypatch):
    write_lines(tmp_path / "in.jsonl", [request(str(number), **chat("Hi"), max_tokens=1) for number in range(60)])
    output = tmp_path / "out.jsonl"
    with monkeypatch.context() as patch:
        patch.setattr(LLM, "failure", property(lambda _: RuntimeError("lost") if output.stat().st_size else None))
        assert "The engine has stopped" in run("run-batch -i in.jsonl -o out.jsonl", status=1)
    earlier = output.read_bytes()
    assert 0 < earlier.count(b"\n") < 60
    run("run-batch -i in.jsonl -o out.jsonl")
    assert output.read_bytes().startswith(earlier)
    assert [record["custom_id"] for record in read_lines(output)] == list(map(str, range(60)))


def test_the_examples_in_the_manual(run, tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    page = (ROOT / "docs/features/batch-jobs.md").read_text().replace("\\\n", "")
    for line in page.splitlines():
        if line.startswith("autodeploy "):
            run(line.removeprefix("autodeploy ").replace(" $M", ""))
    table = read_table(tmp_path / "labelled.csv")
    assert [row["id"] for row in table] == ["001", "002", "003"]
    assert json.loads(table[0]["text"])["sentiment"] in ("positive", "negative")
    replies = [record["response"]["body"]["object"] for record in read_lines(tmp_path / "replies.jsonl")]
    assert replies == ["chat.completion", "text_completion", "list"]
