"""The flags and the file that give `autodeploy serve` several models."""

import logging
import pickle

import pytest

import autodeploy
from autodeploy import LlmArgs, OptionError
from autodeploy.cli import commands, serve_flags, serve_models
from autodeploy.serve.gateway.spec import PoolLimits

FILE = """\
models:
  café:
    model: org/a
    max_seq_len: 20
    tool-parser: hermes
    penalize_prompt: false
    speculative_config: {decoding_type: NGram}
    kv_cache_config: {max_tokens: 64, free_gpu_memory_fraction: 0.7}
    keep_loaded: true
  short: org/b
  org/c:
    idle_seconds: 5
    lora: {tuned: org/d}
"""


@pytest.fixture
def configured(monkeypatch, tmp_path):
    """Returns each model's spec and the arguments of its LLM, by name, and the limits."""

    def configure(*argv, file=None, **saving):
        if file is not None:
            (tmp_path / "m.yaml").write_text(file, **{"encoding": "utf-8"} | saving)
            argv = [*argv, "--models", tmp_path / "m.yaml"]
        args = commands._parse(["serve", *map(str, argv)])
        assert serve_flags.needs_gateway(args)
        specs, limits = serve_models.configure_models(args)
        return {spec.name: (spec, pickle.loads(pickle.dumps(spec)).make_llm()) for spec in specs}, limits

    monkeypatch.setattr(autodeploy, "LLM", LlmArgs, raising=False)
    monkeypatch.setattr(serve_models, "set_up_logging", lambda *_: None)
    monkeypatch.delenv(serve_flags.KEY_VARIABLE, raising=False)
    yield configure
    logging.getLogger("autodeploy").setLevel(logging.NOTSET)


def test_flags_hold_for_all_models_which_divide_the_memory_for_caches(configured, checkpoint):
    models, limits = configured("org/a", checkpoint, "org/c", "--max_seq_len", 9, "--max_memory_gb", 1.5)
    assert list(models) == ["org/a", checkpoint.name, "org/c"]
    assert limits == PoolLimits(max_bytes=1_500_000_000)
    for spec, args in models.values():
        assert (spec.idle_seconds, args.max_seq_len, args.kv_cache_config.free_gpu_memory_fraction) == (900, 9, 0.3)
    models, _ = configured("org/a", "org/b", "--max_loaded_models", 1)
    assert models["org/a"][1].kv_cache_config.free_gpu_memory_fraction is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_each_model_its_own_options(configured, encoding):
    models, _ = configured("--max_seq_len", 9, "--penalize_prompt", file=FILE, encoding=encoding, newline="\r\n")
    found = {
        name: (args.model, args.max_seq_len, spec.idle_seconds, spec.settings.penalize_prompt, args.enable_lora)
        for name, (spec, args) in models.items()
    }
    assert found == {
        "café": ("org/a", 20, None, False, False),
        "short": ("org/b", 9, 900, True, False),
        "org/c": ("org/c", 9, 5, True, True),
    }
    spec, args = models["café"]
    assert (spec.settings.tool_parser, args.speculative_config.decoding_type) == ("hermes", "NGram")
    assert (args.kv_cache_config.max_tokens, args.kv_cache_config.free_gpu_memory_fraction) == (64, 0.7)


@pytest.mark.parametrize(
    ("argv", "entry", "option", "own", "shared"),
    [
        ("--set max_seq_len=9", "max_seq_len: 20", "max_seq_len", 20, 9),
        ("--max-model-len 9", "max_seq_len: 20", "max_seq_len", 20, 9),
        ("--max_seq_len 9", "max_model_len: 20", "max_seq_len", 20, 9),
        ("-tp 2", "world_size: 1", "world_size", 1, 2),
        ("--set trust_remote_code=true", "trust_remote_code: false", "trust_remote_code", False, True),
        ("--revision main", "revision: '1.10'", "revision", "1.10", "main"),
    ],
)
def test_a_models_option_overrides_the_commands_under_any_name(configured, argv, entry, option, own, shared):
    models, _ = configured(*argv.split(), file=f"models: {{a: {{{entry}}}, b: org/b}}")
    assert [getattr(args, option) for _, args in models.values()] == [own, shared]


@pytest.mark.parametrize(
    ("argv", "file", "reason"),
    [
        ("a a", None, "2 models or adapters are named 'a'"),
        ("a b --lora t=x/y", None, "named 't'"),
        ("a ./absent", None, "no folder or file './absent'"),
        ("a b --served_model_name c", None, "only one model"),
        ("a b --keep_loaded --max_loaded_models 1", None, "at least 2"),
        ("", "", "must hold only 'models:'"),
        ("", "models: [a, b]", "must hold only 'models:'"),
        ("", "models: {a: b}\nport: 1", "must hold only 'models:'"),
        ("", "models:\n  a: x\n  a: y", "'a' stands twice.*line 3"),
        ("", "models: {3.10: x}", "Put it in quotes"),
        ("", "models: {a: {revision: 0123456}}", "revision as 42798, and not as text. Put it in quotes"),
        ("", "models: {a: {model: 1.10}}", "model as 1.1, and not as text"),
        ("", "models: {a: [x]}", "model 'a': Give its Hub name"),
        ("", "models: {a: {model: }}", "model has no value"),
        ("", "models: {a: {port: 1}}", "whole server"),
        ("", "models: {a: {max_sq_len: 1}}", "model 'a': Unknown option 'max_sq_len'. Did you mean 'max_seq_len'"),
        ("", "models: {a: {idle_seconds: soon}}", "model 'a': --idle-seconds.*'soon'"),
        ("", "models: {a: {keep_loaded: 'no'}}", "true or false"),
        ("", "models: {a: {keep_loaded: true, idle_seconds: 5}}", "stays loaded"),
    ],
)
def test_bad_models_are_rejected_before_any_loads(configured, argv, file, reason):
    with pytest.raises(OptionError, match=reason):
        configured(*argv.split(), file=file)
