"""The flags and files of `autodeploy serve` and `autodeploy trtllm-serve`, and the plug-in without TensorRT-LLM."""

import dataclasses
import json
import logging
import os
import subprocess
import sys

import pytest

import autodeploy
from autodeploy import LlmArgs
from autodeploy.cli import serve_flags
from autodeploy.cli.main import main
from autodeploy.serve import run
from autodeploy.serve.settings import ServerSettings
from autodeploy.shim.trtllm import hooks, upstream
from tests.support import jobs, server
from tests.support.paths import ROOT

needs_no_upstream = pytest.mark.skipif(upstream.is_installed(), reason="TensorRT-LLM is installed.")


@pytest.fixture
def configured(monkeypatch):
    """Runs the command up to the server, and returns the settings and the LLM's arguments."""

    def configure(*argv, command=("serve",)):
        calls = []
        monkeypatch.setattr(autodeploy, "LLM", LlmArgs, raising=False)
        monkeypatch.setattr(run, "serve", lambda make_llm, settings: calls.append((settings, make_llm())) or 0)
        assert main([*command, "m", *map(str, argv)]) == 0
        return calls[0]

    monkeypatch.delenv(serve_flags.KEY_VARIABLE, raising=False)
    yield configure
    logging.getLogger("autodeploy").setLevel(logging.NOTSET)


@pytest.fixture
def rejection(configured, capsys):
    def reject(*argv, command=("serve",)):
        with pytest.raises((AssertionError, SystemExit)):
            configured(*argv, command=command)
        return capsys.readouterr().err.splitlines()[-1]

    return reject


def test_nothing_is_stated_by_default(configured):
    settings, args = configured()
    assert settings == ServerSettings()
    assert not args.model_fields_set & {"world_size", "tensor_parallel_size", "max_batch_size", "max_num_tokens"}


def test_suffix_drafts_are_on_unless_a_flag_a_file_or_a_variable_says_otherwise(configured, tmp_path, monkeypatch):
    assert configured()[1].auto_speculation
    assert not configured("--no-auto-speculation")[1].auto_speculation
    (tmp_path / "options.yaml").write_text("auto_speculation: false")
    assert not configured("--config", tmp_path / "options.yaml")[1].auto_speculation
    monkeypatch.setenv("AD_AUTO_SPECULATION", "0")
    assert not configured()[1].auto_speculation


def test_grammars_are_prepared_at_the_start_unless_that_is_turned_off(configured):
    assert configured()[1].guided_decoding_backend == "llguidance"
    assert configured("--set", "guided_decoding_backend=null")[1].guided_decoding_backend is None


def test_origins_are_written_as_browsers_send_them(configured):
    flags = ["--allowed_origins", "HTTPS://Example.com:443/", "--allowed-origins", '["http://a:8080", "app://b"]']
    assert configured(*flags)[0].allowed_origins == ["https://example.com", "http://a:8080", "app://b"]


def test_each_setting_has_a_flag():
    assert serve_flags.SETTINGS.keys() == {field.name for field in dataclasses.fields(ServerSettings)}


@pytest.mark.parametrize("dash", "_-")
def test_a_command_of_trtllm_serve(configured, dash, caplog, tmp_path):
    flags = {
        "backend": "_autodeploy",
        "host": "127.0.0.1",
        "port": 9,
        "served_model_name": "name",
        "tool_parser": "auto",
        "reasoning_parser": "qwen3",
        "allowed_image_folder": tmp_path,
        "tp_size": 2,
        "pp_size": 1,
        "cluster_size": 1,
        "generation_config": "trtllm",
        "agent_percentage": 0.0,
        "ep_size": 2,
        "max_beam_width": 1,
        "max_seq_len": 99,
        "hf_revision": "v1",
        "kv_cache_free_gpu_memory_fraction": 0.25,
        "num_postprocess_workers": 4,
    }
    settings, args = configured(*(f"--{name.replace('_', dash)}={value}" for name, value in flags.items()))
    named = {"served_model_name": "name", "reasoning_parser": "qwen3", "allowed_image_folder": tmp_path}
    assert settings == ServerSettings(host="127.0.0.1", port=9, **named)
    assert (args.world_size, args.max_seq_len, args.revision) == (2, 99, "v1")
    assert args.kv_cache_config.free_gpu_memory_fraction == 0.25
    assert "--num_postprocess_workers" in caplog.text


def test_set_beats_flags_which_beat_the_file(configured, caplog, tmp_path):
    (tmp_path / "a.yaml").write_text(
        "max_batch_size: 1\nmax_seq_len: 11\nmax_num_tokens: 5\nreasoning_parser: qwen3\nprint_iter_log: true\n"
        "kv_cache_config: {free_gpu_memory_fraction: 0.1, max_tokens: 64}"
    )
    flags = "--max_batch_size 2 --max_seq_len 22 --set max_seq_len=33 --set kv_cache_config.enable_block_reuse=false"
    argv = ["--extra_llm_api_options", tmp_path / "a.yaml", "--free_gpu_memory_fraction", 0.2, *flags.split()]
    settings, args = configured(*argv)
    assert (args.max_num_tokens, args.max_batch_size, args.max_seq_len, settings.reasoning_parser) == (
        5,
        2,
        33,
        "qwen3",
    )
    cache = {"free_gpu_memory_fraction": 0.2, "max_tokens": 64, "enable_block_reuse": False}
    assert args.kv_cache_config.model_dump(exclude_unset=True) == cache
    for logged in ("print_iter_log", "max_batch_size is overridden", "free_gpu_memory_fraction is overridden"):
        assert caplog.text.count(logged) == 1


@pytest.mark.parametrize(
    ("file", "flags", "meaning"),
    [
        ("world_size: 2", "--tp_size 1", "--world_size 1"),
        ("world_size: 2", "--tp_size 4", "--world_size 4"),
        ("tensor_parallel_size: 2", "--world_size 1", "--world_size 1"),
        ("{}", "--tp_size 2 --set world_size=1", "--world_size 1"),
        ("free_mem_ratio: 0.8", "--free_gpu_memory_fraction 0.5", "--free_gpu_memory_fraction 0.5"),
        ("{}", "--free_gpu_memory_fraction 0.8 --set free_mem_ratio=0.5", "--free_gpu_memory_fraction 0.5"),
        ("kv_cache_dtype: auto", "--kv_cache_dtype float16", "--kv_cache_dtype float16"),
        ("model_kwargs: {torch_dtype: bfloat16}", "--dtype float16", "--dtype float16"),
        ("load_format: dummy", "--set skip_loading_weights=false", ""),
        ("kv_cache_config: {free_gpu_memory_fraction: 0.0}", "", ""),
    ],
)
def test_the_stronger_source_wins_under_any_name(configured, tmp_path, file, flags, meaning):
    (tmp_path / "a.yaml").write_text(file)
    args = configured("--config", tmp_path / "a.yaml", *flags.split())[1]
    assert args.model_dump() == configured(*meaning.split())[1].model_dump()


@pytest.mark.parametrize(
    ("argv", "reason"),
    [
        (["--grpc"], "does not support --grpc"),
        (["--otlp-traces-endpoint", "x"], "--otlp_traces_endpoint needs a URL"),
        (["--otlp-traces-endpoint", "http://[::1"], "--otlp_traces_endpoint needs a URL"),
        (["--port", "8123", "--probe-port", "8123"], "--probe_port must differ from --port"),
        (["--allowed_origins", "example.com"], "must be like https://example.com"),
        (["--allowed-origins", '["*"]'], "any web page"),
        (["--read_seconds", 0], "must be above 0"),
        (["--backend", "pytorch"], "backend='pytorch'"),
        (["--pp_size", 2], "pipeline_parallel_size"),
        (["--cluster_size", 2], "moe_cluster_parallel_size is not supported"),
        (["--tool_parser", "hermez"], "tool_parser='hermez'"),
        (["--reasoning_parser", "qwen"], "reasoning_parser='qwen'"),
        (["--kv_cache_dtype", "nvfp4"], "kv_cache_config.dtype='nvfp4'"),
        (["--lora", "a=x/y", "--lora", "a=x/z"], "one name twice"),
        (["--set", "max_seq_len"], "needs a value"),
        (["--set", "max_seq_len=["], "is not YAML"),
        (["--port", 70000], "from 0 to 65535"),
        (["--drain_seconds", "nan"], "from 0 to"),
        (["--host", ""], "--host is empty"),
        (["--api_key", ""], "key is empty"),
        (["--chat_template", "absent.jinja"], "neither a Jinja template nor"),
        (["--allowed_image_folder", "absent"], "is not a folder"),
        (["--max_batch", 3], "unrecognized arguments: --max_batch"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_bad_flag_is_rejected_by_name(rejection, argv, reason):
    assert reason in rejection(*argv)


def test_the_key_comes_from_a_flag_or_a_variable_and_is_never_shown(configured, rejection, monkeypatch, caplog):
    monkeypatch.setenv(serve_flags.KEY_VARIABLE, "secret 1")
    assert configured("--log_level", "debug")[0].api_key == "secret 1"
    settings, args = configured("--api-key", "secret 2")
    assert settings.api_key == "secret 2"
    shown = [repr(settings), repr(args), rejection("--apikey", "secret"), rejection("-api-key=secret"), caplog.text]
    assert "secret" not in "".join(shown)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chat_template_as_people_save_it(configured, tmp_path, encoding):
    template = "é\n{{ messages }}\n"
    (tmp_path / "a.jinja").write_text(template, encoding, newline="\r\n")
    (tmp_path / "a.json").write_text(json.dumps({"chat_template": template}), encoding)
    for source in (tmp_path / "a.jinja", tmp_path / "a.json", template):
        assert configured("--chat_template", source)[0].chat_template == template


def test_custom_module_dirs_are_imported_first(configured, rejection, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("AD_MAX_SEQ_LEN", "5")
    for name in ("my_models", "json"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("import os; os.environ['AD_MAX_SEQ_LEN'] = '7'")
    assert configured("--custom_module_dirs", tmp_path / "my_models")[1].max_seq_len == 7
    assert "a name no other module has" in rejection("--custom_module_dirs", tmp_path / "json")


@needs_no_upstream
def test_without_tensorrt_llm_its_command_runs_our_server(configured, rejection):
    flags = ["--backend", "_autodeploy", "--tp_size", 2, "--port", 9, "--custom_module_dirs", hooks.PLUGIN_FOLDER]
    assert configured(*flags, command=["trtllm-serve"]) == configured(*flags)
    assert configured(*flags, command=["trtllm-serve", "serve"]) == configured(*flags)
    assert "disaggregated` is not supported" in rejection(command=["trtllm-serve", "disaggregated"])
    with pytest.raises(autodeploy.DeploymentError, match="TensorRT-LLM is not installed"):
        hooks.install()


def python(code, folder):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    return subprocess.run([sys.executable, *code], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("__version__ = '0.21.0'", "0.21.0 does not fit the plug-in, which needs 1.2 or later"),
        ("__version__ = '9.0.0rc1'; LLM = None", "9.0.0rc1 does not fit the plug-in, which needs tensorrt_llm.llmapi."),
        ("raise ImportError('no libcuda')", "is installed, but does not load (ImportError: no libcuda)"),
    ],
)
def test_a_release_that_does_not_fit(tmp_path, code, reason):
    (tmp_path / "tensorrt_llm").mkdir()
    (tmp_path / "tensorrt_llm/__init__.py").write_text(code)
    result = python(["-m", "autodeploy", "trtllm-serve", "m"], tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert reason in line


def test_importing_patches_nothing(tmp_path):
    (tmp_path / "tensorrt_llm.py").write_text("")
    code = """
import sys
finders = list(sys.meta_path)
import autodeploy, autodeploy.shim.trtllm, autodeploy.cli.main
*others, last = sys.meta_path
assert others == finders and type(last) is autodeploy.compat.MovedModuleImporter  # It finds only our old paths.
assert not [name for name in sys.modules if name.startswith(("tensorrt_llm", "torch"))]
"""
    assert python(["-c", code], tmp_path).stderr == ""


def llmapi_launch(size):
    """Stands in for trtllm-llmapi-launch on rank 0: it sets its variables, and hides those of MPI from a child."""
    script = f"""
        export TLLM_SPAWN_PROXY_PROCESS=1 TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR=ipc://unused tllm_mpi_size={size}
        (unset ${{!OMPI_@}} ${{!PMI_@}} ${{!MPI_@}} ${{!SLURM_@}}; "$@") &
        wait $!
    """
    return ["bash", "-c", script, "trtllm-llmapi-launch", sys.executable]


ONE_HOST = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}


@pytest.mark.parametrize(
    ("size", "variables", "flags", "expected"),
    [
        (2, ONE_HOST, [], "world_size 2"),
        (2, ONE_HOST, ["--data_parallel_size", 2], "world_size 1"),
        (2, ONE_HOST, ["--world_size", 3], "world_size 3"),
        (1, {"PMI_RANK": "0", "PMI_SIZE": "3", "MPI_LOCALNRANKS": "3"}, [], "world_size 3"),
        (2, ONE_HOST | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, [], "spans hosts"),
        (2, {"SLURM_STEP_NUM_NODES": "2"}, [], "spans hosts"),
    ],
)
def test_the_ranks_under_their_launcher(size, variables, flags, expected):
    code = """
import sys
from autodeploy.cli import commands, serve
print("world_size", serve.configure(commands.build_parser().parse_args(sys.argv[1:]))[1]["world_size"])
"""
    with jobs.running(*llmapi_launch(size), "-c", code, "serve", "m", *flags, **variables) as job:
        assert (job.status() == 0) == expected.startswith("world_size")
    assert expected in job.output


@pytest.mark.heavy
@pytest.mark.parametrize("llm", ["in turn"], indirect=True)
def test_our_server_runs_on_its_own_ranks_under_their_launcher(checkpoint, llm):
    with server.process(checkpoint, "--backend", "_autodeploy", start=llmapi_launch(2), **ONE_HOST) as served:
        answer = served.openai.completions.create(model="m", prompt="one", max_tokens=6, temperature=0)
        assert sum("autodeploy.executor.rank_main" in process.cmdline() for process in served.job.processes()) == 1
    assert answer.choices[0].text == llm.generate("one", autodeploy.SamplingParams(max_tokens=6)).outputs[0].text
