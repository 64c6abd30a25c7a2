"""DemoLLM against transformers and against LLM, and the examples that go with it."""

import gc
import json
import runpy
import subprocess
import sys
import threading
import weakref

import pytest
import torch

from autodeploy import LLM, DemoLLM, OptionError, RequestError, SamplingParams
from autodeploy.engine.multimodal.encoder import VisionEncoder
from autodeploy.errors import RankError
from autodeploy.shim import demollm
from tests.support import tiny, tiny_vision, zoo_models
from tests.support.paths import EXAMPLES
from tests.support.tiny_vision import chat, make_image

SMALL = {"max_num_tokens": 16, "max_batch_size": 3, "max_seq_len": 128, "kv_cache_config": {"max_tokens": 160}}
heavy = pytest.mark.heavy


@pytest.fixture(scope="module")
def demo(checkpoint):
    with DemoLLM(model=checkpoint, mode="graph", world_size=0, num_threads=1, stream_interval=3, **SMALL) as demo:
        yield demo


@pytest.fixture(scope="module")
def engine(checkpoint):
    with LLM(checkpoint, mode="graph", num_threads=1, stream_interval=3) as engine:
        yield engine


@pytest.fixture
def disposable(checkpoint):
    with DemoLLM(model=checkpoint, mode="transformers", num_threads=1, **SMALL) as demo:
        yield demo


def before_steps(monkeypatch, demo, hook):
    program = demo._executor.runner.program
    forward = program.forward
    monkeypatch.setattr(program, "forward", lambda step: (hook(step), forward(step))[1])


def raising(error):
    def fail(*_):
        raise error

    return fail


def assert_matches(demo, reference):
    for result in tiny.generate(demo, tiny.prompts(1, 70, 16, 17, 5, 100), max_tokens=12, logprobs=3):
        tiny.assert_follows(reference, result, 1e-3)
        expected = tiny.logits_of(reference, result.prompt_token_ids)
        torch.testing.assert_close(result.context_logits, expected, atol=1e-3, rtol=0)


def test_batches_fit_the_budget_and_the_blocks_and_match_transformers(demo, reference, monkeypatch):
    steps = []
    before_steps(monkeypatch, demo, steps.append)
    assert_matches(demo, reference)
    tiny.generate(demo, tiny.prompts(2, 2, 2, 2), max_tokens=2)  # Here the blocks would hold one more.
    assert max(len(step.token_ids) for step in steps) == 16
    assert max(len(step.context_lengths) for step in steps) == 3
    assert max(max(step.block_table) for step in steps) == 4


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("mistral", "graph"),
        ("llama", "transformers"),
        pytest.param("bamba", "graph", marks=zoo_models.needs_state_functions),
        pytest.param("mamba", "graph", marks=[heavy, zoo_models.needs_state_functions]),
    ],
)
def test_windows_recurrent_states_and_transformers_mode(tmp_path, family, mode):
    tiny.save(tmp_path, family) if family in tiny.FAMILIES else zoo_models.build(family, tmp_path)
    with LLM(tmp_path, runtime="demollm", mode=mode, skip_tokenizer_init=True, num_threads=1, **SMALL) as demo:
        assert isinstance(demo, DemoLLM)
        assert_matches(demo, tiny.reference(tmp_path))


@pytest.mark.parametrize("family", ["gemma3", *(pytest.param(f, marks=heavy) for f in ("qwen2_5_vl", "qwen3_vl"))])
def test_images(tmp_path, family, monkeypatch):
    prompts = [
        chat(make_image(0), "What?"),
        chat("None."),
        chat("One ", make_image(1, 30, 70), " and ", make_image(2), "?"),
    ]
    reference = tiny_vision.Reference(tiny_vision.save(tmp_path, family))
    with DemoLLM(model=tmp_path, max_num_tokens=7, max_seq_len=350, num_threads=1) as demo:
        for prompt, result in zip(prompts, tiny.generate(demo, prompts, max_tokens=6, logprobs=5), strict=True):
            reference.assert_same(prompt, result)
            assert len(result.context_logits) == len(result.prompt_token_ids)
        monkeypatch.setattr(VisionEncoder, "encode_next", raising(ValueError("blind")))
        failed, text = demo.generate(prompts[:2], use_tqdm=False, return_errors=True)
        assert "vision encoder failed (ValueError: blind)" in str(failed)
        assert text.finished


def test_each_request_of_a_batch_gets_what_the_engine_gives(demo, engine):
    plain = tiny.generate(engine, "Hello", max_tokens=12).outputs[0].token_ids

    def cases():
        return [
            {"temperature": 0.9, "seed": 1, "n": 5, "logprobs": 2},
            {"temperature": 1.2, "top_k": 20, "top_p": 0.9, "seed": 2, "n": 2, "best_of": 4},
            {"stop_token_ids": [plain[4]]},
            {"stop": "lo w", "logits_processor": tiny.script(engine.tokenizer.encode("Hello world")[1:])},
            {"logits_processor": tiny.script([5, 6, tiny.EOS])},
            {"repetition_penalty": 1.5, "frequency_penalty": 1, "bad_token_ids": plain[:1], "min_tokens": 3},
            {"prompt_logprobs": 2, "exclude_input_from_output": False},
            {"max_tokens": None, "ignore_eos": True},
        ]

    def run(llm):
        params = [SamplingParams(**{"max_tokens": 12} | case) for case in cases()]
        return [result.outputs for result in llm.generate(["Hello"] * len(params), params, use_tqdm=False)]

    ours, theirs = run(demo), run(engine)
    assert ours[:-1] == theirs[:-1]
    assert [outputs[0].finish_reason for outputs in ours[2:5]] == ["stop"] * 3
    assert ours[-1][0].token_ids == theirs[-1][0].token_ids[: 128 - 6]


def test_a_stream_comes_afterwards_in_the_same_pieces(demo, engine):
    params = SamplingParams(max_tokens=8, ignore_eos=True, return_perf_metrics=True, return_generation_logits=True)
    ours, theirs = results = [llm.generate_async("Hi", params, streaming=True) for llm in (demo, engine)]
    pieces = [[update.outputs[0].token_ids_diff for update in result] for result in results]
    assert pieces[0] == pieces[1]
    assert list(map(len, pieces[0])) == [1, 2, 3, 2]
    assert ours.outputs[0].generation_logits.equal(theirs.outputs[0].generation_logits)
    assert ours.metrics_dict.keys() == theirs.metrics_dict.keys() >= {"ttft", "tpot"}
    assert not params.return_context_logits
    with pytest.raises(OptionError, match="get_stats"):
        demo.get_stats()


def test_context_logits_that_nobody_asked_for_are_limited(demo, reference, monkeypatch):
    monkeypatch.setattr(demollm, "UNASKED_LOGITS_BYTES", 30 * tiny.VOCAB * 4)
    params = [SamplingParams(max_tokens=2, logprobs=0, return_context_logits=asks) for asks in (0, 0, 1, 0)]
    results = demo.generate(tiny.prompts(20, 20, 40, 10), params, use_tqdm=False)
    assert [result.context_logits is not None for result in results] == [True, False, True, True]
    tiny.assert_follows(reference, results[1], 1e-3)


def test_the_model_runs_in_the_callers_thread_and_leaves_its_settings(checkpoint):
    seen, before, threads = set(), torch.get_num_threads(), set(threading.enumerate())
    with DemoLLM(model=checkpoint, world_size=0, mode="transformers", num_threads=before + 1) as demo:
        demo._executor.runner.program.module.register_forward_hook(
            lambda *_: seen.add((threading.current_thread(), torch.get_num_threads(), torch.is_grad_enabled()))
        )
        demo.generate_async("Hi", SamplingParams(max_tokens=2))
        assert seen == {(threading.current_thread(), before + 1, False)}
        assert set(threading.enumerate()) <= threads
    assert (torch.get_num_threads(), torch.is_grad_enabled()) == (before, True)


def test_a_bad_request_fails_alone(demo, reference):
    bad = [
        {"logits_processor": raising(ValueError("mine")), "n": 4, "temperature": 1},
        {"bad_token_ids": list(range(tiny.VOCAB))},
        {"logits_processor": lambda *_: demo.generate("Nested", use_tqdm=False)},
    ]
    params = [SamplingParams(max_tokens=4, logprobs=0, **case) for case in [{}, *bad, {}]]
    first, *errors, last = demo.generate(tiny.prompts(3, 4, 5, 6, 7), params, use_tqdm=False, return_errors=True)
    for error, text in zip(errors, ["ValueError: mine", "no token to choose", "its own steps"], strict=True):
        assert isinstance(error, RequestError)
        assert text in str(error)
    for result in (first, last):
        tiny.assert_follows(reference, result, 1e-3)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_ctrl_c_and_errors_of_the_model_reach_the_caller_and_leave_it_usable(demo, reference, monkeypatch, error):
    with monkeypatch.context() as patch:
        before_steps(patch, demo, lambda step: len(step.context_lengths) > 1 and raising(error)())
        with pytest.raises(error):
            tiny.generate(demo, tiny.prompts(9, 9, 9, 9))
    assert_matches(demo, reference)


def test_ctrl_c_in_a_logits_processor_is_not_taken_for_its_fault(demo):
    with pytest.raises(KeyboardInterrupt):
        tiny.generate(demo, "Hi", logits_processor=raising(KeyboardInterrupt))


def test_a_lost_rank_fails_the_open_requests_and_all_later_ones(disposable, monkeypatch):
    before_steps(
        monkeypatch, disposable, lambda step: len(step.token_ids) == 5 and raising(RankError("Rank 1 died."))()
    )
    prompts, params = tiny.prompts(3, 5, 4, 4, 4), SamplingParams(max_tokens=1)
    done, *errors = disposable.generate(prompts, params, use_tqdm=False, return_errors=True)
    assert done.outputs[0].length == 1
    assert all("Rank 1 died." in str(error) and isinstance(error.__cause__, RankError) for error in errors)
    with pytest.raises(RuntimeError, match=r"Rank 1 died\. Make a new LLM"):
        disposable.generate_async("Hi")


def test_shutdown_from_another_thread_ends_the_loop_and_frees_the_program_once(disposable, monkeypatch):
    executor, closed, closer = disposable._executor, [], threading.Thread(target=disposable.shutdown)
    program = weakref.ref(executor.runner.program)
    monkeypatch.setattr(type(program()), "close", lambda _: closed.append(True))

    def shut_down(*_):
        closer.start()
        while not executor._is_stopped:
            closer.join(0.01)
        assert not closed

    with pytest.raises(RequestError, match="was shut down"):
        tiny.generate(disposable, tiny.prompts(3, 3, 3, 3), logits_processor=shut_down)
    closer.join()
    executor.shutdown()
    gc.collect()
    assert (closed, program()) == ([True], None)
    with pytest.raises(RuntimeError, match="was shut down"):
        disposable.generate_async("Hi")


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(EXAMPLES / "build_and_run_ad.py"))["main"]


def test_the_script_merges_files_and_dotted_flags(script, tmp_path, capsys):
    (first := tmp_path / "a.yaml").write_text("model: a\nargs: {max_seq_len: 64, model_kwargs: {x: 1, y: 1}}")
    (second := tmp_path / "b.yaml").write_text("args: {model_kwargs: {y: 2}}\nprompt: {batch_size: 9}")
    flags = "--args.model b --args.world-size 2 --args.model-kwargs.num-hidden-layers=2 --args.model-kwargs.z False"
    flags += " --prompt.batch-size 3 --prompt.sp-kwargs.top-k -1 --benchmark.enabled --benchmark.isl 100 --dry-run"
    script([*flags.split(), "--prompt.queries", "Q: why?", "no", "--yaml-extra", str(first), str(second)])
    config = json.loads(capsys.readouterr().out)
    model_kwargs = {"x": 1, "y": 2, "num_hidden_layers": 2, "z": False}
    assert config["args"] == {"model": "b", "world_size": 2, "max_seq_len": 228, "model_kwargs": model_kwargs}
    assert config["prompt"]["queries"] == ["Q: why?", "no", "Q: why?"]
    assert config["prompt"]["sp_kwargs"] == {"max_tokens": 100, "top_k": -1, "temperature": 1}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model m --prompt.batchsize 2", "Did you mean '--prompt.batch-size'"),
        ("--model m --dryrun", "Did you mean '--dry-run'"),
        ("--model m --args.word-size 2", "Did you mean 'world_size'"),
        ("--model m --prompt.sp-kwargs.max-token 2", "Did you mean 'max_tokens'"),
        ("--model m --benchmark.bs 0", "--benchmark.bs=0"),
        ("--model m --yaml-extra absent.yaml", "Cannot read"),
        ("--dry-run", "model: Field required"),
        ("m", "follows no option"),
    ],
)
def test_the_script_explains_bad_options(script, flags, message):
    with pytest.raises(OptionError, match=message):
        script(flags.split())


def test_the_script_prompts_and_times_a_model(script, checkpoint, tmp_path):
    flags = "--args.runtime demollm --args.world-size 0 --args.num-threads 1 --args.model-kwargs.num-hidden-layers=1"
    flags += " --prompt.queries Hi --prompt.sp-kwargs.top-k 1 --prompt.sp-kwargs.max-tokens 9 --benchmark.enabled true"
    flags += " --benchmark.isl 8 --benchmark.osl 4 --benchmark.num 2 --benchmark.store-results"
    script(["--model", str(checkpoint), *flags.split(), f"--benchmark.results-path={tmp_path}/new/out.json"])
    results, tokenizer = json.loads((tmp_path / "new/out.json").read_text()), tiny.tokenizer()
    reference, ids = tiny.reference(checkpoint), tokenizer.encode("Hi")
    del reference.model.layers[1:]
    for _ in range(9):
        ids.append(tiny.logits_of(reference, ids)[-1].argmax().item())
    assert results["prompts_and_outputs"] == [["Hi", tokenizer.decode(ids[3:], skip_special_tokens=True)]] * 2
    assert len(results["benchmark_results"]["seconds"]) == 2


@heavy
@pytest.mark.parametrize("command", ["build_and_run_ad.py --model", "multi_gpu.py"])
def test_the_examples_run_as_programs(checkpoint, command):
    name, *flags = command.split()
    printed = subprocess.check_output([sys.executable, EXAMPLES / name, *flags, checkpoint], text=True)
    assert printed.count("' -> ") >= 2
