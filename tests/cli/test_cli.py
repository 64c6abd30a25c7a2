import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from autodeploy import OptionError, SamplingParams
from autodeploy.cli import terminal
from autodeploy.cli.main import main
from autodeploy.config.sources import read_yaml
from autodeploy.core.outputs import CompletionOutput, EngineOutput
from autodeploy.llmapi.result import OutputQueue, RequestOutput
from tests.support.paths import EXAMPLES


@pytest.fixture
def cli(checkpoint, capsys):
    def run(command, *args, status=0):
        capsys.readouterr()
        assert main([command, str(checkpoint), *map(str, args)]) == status
        return capsys.readouterr()

    return run


def answer(llm, prompt):
    return llm.generate(prompt, SamplingParams(max_tokens=6), use_tqdm=False).outputs[0].text


def user(text):
    return {"role": "user", "content": text}


def test_generate_prints_each_answer(cli, llm):
    assert cli("generate", "one", "--max-tokens", 6, "two").out == f"{answer(llm, 'one')}\n{answer(llm, 'two')}\n"
    assert cli("generate", "--chat", "--max_tokens=6", "one").out == answer(llm, {"messages": [user("one")]}) + "\n"


def test_a_file_of_prompts_gives_json_lines_and_a_bad_one_fails_alone(cli, llm, tmp_path):
    prompts = [{"id": "a", "prompt": "é\u2028x"}, {"prompt_token_ids": [9999]}, {"messages": [user("Hi")]}, "text"]
    (tmp_path / "in.jsonl").write_text("\n\n".join(json.dumps(prompt, ensure_ascii=False) for prompt in prompts))
    printed = cli("generate", "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--max-tokens", 6, status=1)
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert [record["line"] for record in records] == [1, 3, 5, 7]
    assert [record.get("text") for record in records] == [
        answer(llm, "é\u2028x"),
        None,
        answer(llm, prompts[2]),
        answer(llm, "text"),
    ]
    assert records[0]["id"] == "a"
    assert "outside the vocabulary" in records[1]["error"]
    assert "1 of 4 prompts failed" in printed.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_yaml_as_people_save_it(tmp_path, encoding, newline):
    lines = ["model: café", "", "kv_cache_config:", "  ", "  max_tokens: 64 ", ""]
    (tmp_path / "options.yaml").write_bytes(newline.join(lines).encode(encoding))
    assert read_yaml(tmp_path / "options.yaml") == {"model": "café", "kv_cache_config": {"max_tokens": 64}}


@pytest.mark.parametrize(
    "content",
    [
        b"a: 1\r\n\r\n# caf\xe9\r\n",
        b"\xef\xbb\xbfa: 1\r\r\xe9",
        "a: 1\n# \u010a\nb: 2".encode("utf-16")[:-1],
        b"a: 1\n\nb: \x1b[0m",
        b"a:\n\n\tb: 2",
    ],
    ids=["Windows-1252", "after a BOM", "cut UTF-16", "a control character", "a tab"],
)
def test_bad_yaml_names_the_line(tmp_path, content):
    (tmp_path / "options.yaml").write_bytes(content)
    with pytest.raises(OptionError, match=r"options\.yaml., line 3"):
        read_yaml(tmp_path / "options.yaml")


def test_mistakes_give_one_line_and_lose_nothing(cli, tmp_path):
    (prompts := tmp_path / "in.txt").write_text("Hi")
    (earlier := tmp_path / "earlier.jsonl").write_text("kept")
    mistakes = {
        "Give prompts": [],
        "absent.txt": ["-i", tmp_path / "absent.txt"],
        "overwrite": ["-i", prompts, "-o", prompts],
        "Cannot write": ["Hi", "-o", tmp_path / "absent/out.jsonl"],
        "top_p": ["Hi", "--top-p", 2],
        "dtype": ["Hi", "--dtype", "int3", "-o", earlier],
    }
    for reason, args in mistakes.items():
        (line,) = cli("generate", *args, status=1).err.splitlines()
        assert reason in line
    assert (prompts.read_text(), earlier.read_text()) == ("Hi", "kept")


def test_chat_keeps_the_history_until_it_is_cleared(cli, llm, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\n\ntwo\n/clear\none\n"))
    opening = [{"role": "system", "content": "Be brief."}, user("one")]
    first = answer(llm, {"messages": opening})
    second = answer(llm, {"messages": [*opening, {"role": "assistant", "content": first}, user("two")]})
    assert cli("chat", "--system", "Be brief.", "--max-tokens", 6).out == f"{first}\n{second}\n{first}\n"


def test_a_terminal_gets_no_control_characters(capsys, monkeypatch):
    (queue := OutputQueue()).put(EngineOutput([CompletionOutput(0, "a\x1b[2J\tb")], finished=True))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    terminal.stream(RequestOutput(1, None, [], 1, queue, print))
    assert capsys.readouterr().out == "a\ufffd[2J\tb\n"


def test_inspect_shows_the_report_a_layer_and_the_times(cli):
    report, before, after, times = cli("inspect").out.split("\n\n")
    assert "yes, largest logprob error" in report
    assert "aten.rsqrt" in before
    assert "gated_linear" in after
    assert "aten." not in after
    assert "paged_attention" in times
    assert json.loads(cli("inspect", "--json").out)["op_milliseconds"]["decode"]["linear"] > 0


def test_the_installed_command_reads_standard_input(checkpoint, llm):
    command = [Path(sys.executable).with_name("autodeploy"), "generate", checkpoint, "-i", "-", "--max-tokens", "6"]
    done = subprocess.run(command, input=b"one\n", capture_output=True, check=True)
    assert (json.loads(done.stdout)["text"], done.stderr) == (answer(llm, "one"), b"")


@pytest.mark.heavy
def test_the_streaming_example(checkpoint):
    example = EXAMPLES / "streaming.py"
    lines = subprocess.run([sys.executable, example, checkpoint], capture_output=True, check=True).stdout.splitlines()
    assert {line.split(b":")[0] for line in lines} == {b"sea", b"moon"}
