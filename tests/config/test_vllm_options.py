"""vLLM's keywords and flags, and the page that lists them."""

import logging
import re
import runpy
import shlex

import pytest

from autodeploy import KvCacheConfig, LlmArgs, OptionError
from autodeploy.cli import commands, options, serve, serve_flags
from autodeploy.config.vllm_options import TABLE, Hint, Option, Refused, Setting
from tests.support.paths import EXAMPLES, ROOT

PAGE = (ROOT / "docs/migrating/from-vllm.md").read_text()


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv(serve_flags.KEY_VARIABLE, raising=False)


def served(line):
    """The server's settings and the options of its LLM."""
    settings, llm_options = serve.configure(commands._parse(["serve", *shlex.split(line)]))
    return settings, LlmArgs(**llm_options).model_dump()


def dumped(**keywords):
    return LlmArgs(model="m", **keywords).model_dump()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-model-len 32K --max_num_seqs=8", "--max-seq-len 32768 --max-batch-size 8"),
        ("--max-num-batched-tokens 1.1k --max-model-len -1", "--max-num-tokens 1100"),
        ("-tp 2 -dp=3 -pp 1", "--world-size 2 --data-parallel-size 3"),
        ("--no-enable-prefix-caching", "--set kv_cache_config.enable_block_reuse=false"),
        ("--disable-prefix-caching --enable-prefix-caching", ""),
        ("--block-size 16 --kv-cache-dtype fp8_e4m3", "--set attn_page_size=16 --kv-cache-dtype fp8"),
        ("--no-enable-chunked-prefill", "--set enable_chunked_prefill=false"),
        ("--async-scheduling", "--set disable_overlap_scheduler=false"),
        ("--gpu-memory-utilization 0.8 --seed 0", "--set gpu_memory_utilization=0.8 --set seed=0"),
        ("""--hf-overrides '{"a": 1}' --load-format dummy""", "--set model_kwargs.a=1 --skip-loading-weights"),
        ("""--override-generation-config '{"top_k": 2}'""", "--set override_generation_config.top_k=2"),
        (
            """-sc '{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}'""",
            "--set 'speculative_config={decoding_type: NGram, max_draft_len: 5, max_matching_ngram_size: 4}'",
        ),
        (
            """--speculative-config '{"model": "small"}'""",
            "--set 'speculative_config={decoding_type: DraftTarget, speculative_model: small}'",
        ),
        (
            """--enable-lora --lora-modules a=x '{"name": "b", "path": "y"}' --max-lora-rank 8 --lora c=z""",
            "--lora c=z --lora a=x --lora b=y --set lora_config.max_lora_rank=8",
        ),
        (
            """-sc '{"method": "deepseek_mtp", "draft_tensor_parallel_size": 1}'""",
            "--set speculative_config.decoding_type=MTP",
        ),
        ("--enable-auto-tool-choice --tool-call-parser hermes", "--tool_parser hermes"),
        (
            """--limit-mm-per-prompt '{"image": 0, "video": 1}' --shutdown-timeout 5""",
            "--max_images 0 --drain_seconds 5",
        ),
        (
            "--trust-request-chat-template --allowed-local-media-path .",
            "--allow_request_chat_template --allowed_image_folder .",
        ),
        ("--enforce-eager --swap-space 4 --quantization awq --cpu-offload-gb 0 --task generate", ""),
    ],
)
def test_a_command_line_of_vllm_means_the_same_as_ours(theirs, ours):
    assert served(f"m {theirs}") == served(f"{theirs} --model m") == served(f"m {ours}")


def test_keywords_and_files_merge_with_ours_by_priority(tmp_path, caplog):
    (tmp_path / "vllm.yaml").write_text("max-model-len: 1k\nmax-num-seqs: 4\nblock-size: 64\nenforce-eager: true\n")
    cache = KvCacheConfig(max_tokens=99)
    with caplog.at_level(logging.INFO, "autodeploy"):
        args = LlmArgs(
            model="m",
            yaml_extra=tmp_path / "vllm.yaml",
            max_batch_size=2,
            enable_prefix_caching=False,
            kv_cache_config=cache,
        )
    assert (args.max_seq_len, args.max_batch_size) == (1000, 2)
    assert args.kv_cache_config == KvCacheConfig(max_tokens=99, tokens_per_block=64, enable_block_reuse=False)
    assert caplog.text.count("hints for vLLM's own engine: enforce_eager") == 1
    assert dumped(max_model_len=None, quantization=None, hf_token=None) == dumped()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_model_len": 8, "max_seq_len": 9}, "max_model_len and max_seq_len mean the same"),
        ({"max_model_length": 8}, "Did you mean 'max_model_len'"),
        ({"hf_overrides": len}, "must be a dict"),
        ({"speculative_config": {"method": "medusa"}}, "Use one of ngram"),
        ({"tool_call_parser": "hermes"}, "Give it to the server, as --tool-call-parser"),
        ({"gpu_memory_utilization": 90}, "less than or equal to 1"),
    ],
)
def test_a_bad_keyword(keywords, message):
    with pytest.raises(OptionError, match=message):
        dumped(**keywords)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-model-len 8 --max-seq-len 9", "--max-model-len and --max-seq-len set the same"),
        ("-tp 2 --tp_size 4", "set the same"),
        ("--max-model-len long", "--max-model-len cannot be 'long'"),
        ("--quantization fp8", "set quantize to int8"),
        ("-t 8", "unrecognized arguments: -t."),
        ("-p 8000", "unrecognized arguments: -p."),
        ("--enable-prefix-caching False", "or --no-enable-prefix-caching alone"),
        ("--api-key first secret", "take one value each"),
        ("--no-exclude-tools-when-tool-choice-none", "never shown the tools"),
        ("--distributed-executor-backend external_launcher", "only rank 0"),
        ("--hf-token secret", "Set the variable HF_TOKEN"),
        ("--lora-modules x", "needs a name and a path"),
        ("--limit-mm-per-prompt image=2", "--limit-mm-per-prompt cannot be"),
        ("--allowed-local-media-path absent", "is not a folder"),
        ("--max-model-length 8", "Did you mean '--max-model-len'"),
        ("--max_num_seq=8", "Did you mean '--max-num-seqs'"),
        ("--spare-blocks-ratio 0.1", "as --set spare_blocks_ratio=VALUE"),
        ("--enable-per-request-metrics secret", "--help lists the flags"),
    ],
)
def test_a_bad_flag(line, message, capsys):
    with pytest.raises((OptionError, SystemExit)) as caught:
        served(f"m {line}")
    shown = str(caught.value) + capsys.readouterr().err
    assert message in shown
    assert "secret" not in shown


def test_other_commands_take_the_flags_and_keep_their_own():
    line = "generate --max-model-len 64 m -tp 1 first --max-num 7 --seed 3 --max-num-seqs 2 second"
    args = commands._parse(line.split())
    llm_args = LlmArgs(**options.engine_options(args))
    assert (llm_args.max_seq_len, llm_args.max_num_tokens, llm_args.max_batch_size) == (64, 7, 2)
    assert (args.prompts, args.seed, llm_args.seed) == (["first", "second"], 3, None)
    assert commands._parse(["generate", "m", "--", "--enforce-eager"]).prompts == ["--enforce-eager"]


def rows(heading):
    """The names in the first and the second column of a section's table, or in its list."""
    section = PAGE.split(f"\n### {heading}\n")[1].split("\n#")[0]
    lines = [line.strip("|").split("|") for line in section.splitlines() if line.startswith(("| `", "`"))]
    if "\n|" in section:
        lines = [cells for cells in lines if len(cells) > 1]
    return {name: cells[1:2] for cells in lines for name in re.findall(r"`(\w+)`", cells[0])}


def test_the_page_agrees_with_the_table():
    def of_kind(kind):
        return {name: entry for name, entry in TABLE.items() if isinstance(entry, kind)}

    same = {name for name, entry in of_kind(Option).items() if entry.target == name}
    assert rows("The same names").keys() == same <= {*LlmArgs.model_fields, "load_format"}
    assert not (TABLE.keys() - same) & LlmArgs.model_fields.keys()  # The table would hide such an option.
    for heading, kind in [("Other names", Option), ("Flags of the server", Setting)]:
        targets = {name: [f" `{entry.target}` "] for name, entry in of_kind(kind).items() if name not in same}
        assert rows(heading) == targets
    assert rows("Ignored").keys() == of_kind(Hint).keys()
    assert rows("Refused").keys() == of_kind(Refused).keys()
    for name in of_kind(Hint):
        assert dumped(**{name: 7}) == dumped()
    for name in of_kind(Refused):
        with pytest.raises(OptionError, match=f"{name} is not supported"):
            dumped(**{name: 7})


@pytest.mark.parametrize("page", ["from-vllm", "from-ollama"])
def test_the_commands_on_the_pages_parse(page):
    text = (ROOT / f"docs/migrating/{page}.md").read_text().replace("\\\n", "")
    lines = re.findall(r"^autodeploy (.*)", text, re.MULTILINE)
    assert lines
    for line in lines:
        assert commands._parse(shlex.split(line, comments=True)).command == line.split()[0]


@pytest.mark.heavy
def test_the_example(capsys):
    runpy.run_path(str(EXAMPLES / "from_vllm.py"))["llm"].shutdown()
    assert re.search(r"Paris.*Tokyo", capsys.readouterr().out, re.DOTALL)


def test_sleep_mode_turns_routes_on_and_changes_nothing_of_the_llm():
    settings, options = served("m --enable-sleep-mode")
    assert settings.enable_sleep_mode
    assert options == served("m")[1]
