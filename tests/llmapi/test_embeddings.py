"""Embeddings, against transformers and sentence-transformers."""

import json

import pytest
import torch
from torch.nn.functional import cosine_similarity, normalize

from autodeploy import LLM, CheckpointError, LoRARequest, OptionError, RequestError, SamplingParams
from autodeploy.errors import PromptTooLongError
from tests.support import adapters, tiny
from tests.support.sentence_models import save_sentences

TEXTS = ["A cat sits.", "x", "Größere Texte — with several sentences. " * 2, "query: tea"]


@torch.no_grad()
def hidden_states(module, token_ids):
    return module(torch.tensor([token_ids]), output_hidden_states=True).hidden_states[-1][0]


def test_a_decoder_embeds_between_its_generating_steps(llm, reference):
    prompts = tiny.prompts(1, 7, 150, 400)
    running = llm.generate_async(prompts[2], SamplingParams(max_tokens=40, logprobs=1, ignore_eos=True))
    states = [hidden_states(reference, prompt) for prompt in prompts]
    torch.testing.assert_close(
        llm.embed(prompts), normalize(torch.stack([x.mean(0) for x in states])), atol=1e-5, rtol=0
    )
    last = llm.embed(prompts, pooling="lasttoken", normalize=False)
    torch.testing.assert_close(last, torch.stack([x[-1] for x in states]), atol=1e-4, rtol=0)
    assert llm.embed_async(prompts[2], pooling="lasttoken").result().cached_tokens == 128
    tiny.assert_follows(reference, running.result(), 1e-3)
    assert llm.embed("hi", dimensions=5).norm() == pytest.approx(1)
    assert llm.embed("hi", dimensions=5).shape == (5,)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "transformers"},
        {"compile_backend": "torch-simple"},
        {"runtime": "demollm", "world_size": 0},
        {"speculative_config": {"decoding_type": "NGram"}},
        pytest.param({"world_size": 2, "data_parallel_size": 2}, marks=pytest.mark.heavy),
    ],
    ids=lambda options: next(iter(options)),
)
def test_with_other_options(checkpoint, reference, options):
    prompts = [*tiny.prompts(3, 100), [7, 8] * 24 + [7]]
    expected = torch.stack([hidden_states(reference, prompt).amax(0) for prompt in prompts])
    with LLM(checkpoint, max_num_tokens=48, **options) as llm:
        torch.testing.assert_close(llm.embed(prompts, pooling="max", normalize=False), expected, atol=1e-4, rtol=0)


def test_a_long_text_is_truncated_only_on_request(llm):
    (prompt,) = tiny.prompts(401)
    with pytest.raises(PromptTooLongError):
        llm.embed(prompt)
    assert llm.embed("Hello", truncate_prompt_tokens=3).equal(llm.embed("He"))
    for max_tokens in (-1, 1000):
        assert llm.embed(prompt, truncate_prompt_tokens=max_tokens).equal(llm.embed(prompt[:400]))


def test_with_an_adapter(checkpoint, tmp_path):
    (prompt,), request = tiny.prompts(40), LoRARequest("a", 1, adapters.save(tmp_path, checkpoint))
    with LLM(checkpoint, enable_lora=True) as llm:
        vectors = llm.embed([prompt, prompt], lora_request=[request, None], normalize=False)
    for vector, folder in zip(vectors, (tmp_path, None), strict=True):
        expected = hidden_states(adapters.reference(checkpoint, folder), prompt).mean(0)
        torch.testing.assert_close(vector, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ([1] * 401, {}, "401 tokens.*truncate"),
        ([999], {}, "outside the vocabulary"),
        ([[]], {}, "empty"),
        ({"prompt": "a"}, {}, "not dict"),
        ("\ud800", {}, "surrogate"),
        ("a", {"pooling": "median"}, "one of cls"),
        ("a", {"dimensions": 73}, "from 1 to 72"),
        ("a", {"normalize": "no"}, "of type bool"),
        ("a", {"truncate_prompt_tokens": 0}, "-1 or at least 1"),
        ("a", {"prompt_name": "query"}, "no prompt named"),
    ],
)
def test_bad_input(llm, text, options, message):
    with pytest.raises(RequestError, match=message):
        llm.embed(text, **options)


@pytest.mark.parametrize(
    ("family", "modes", "mode", "ranks"),
    [
        ("bert", ["cls", "max", "mean_sqrt_len_tokens", "weightedmean"], "graph", 1),
        ("xlm-roberta", ["mean"], "graph", 1),
        ("qwen3", ["lasttoken"], "graph", 1),
        ("mpnet", ["mean"], "transformers", 1),
        pytest.param("bert", ["mean"], "graph", 2, marks=pytest.mark.heavy),
    ],
)
def test_checkpoints_of_sentence_transformers(tmp_path, family, modes, mode, ranks):
    settings = (
        {"prompts": {"query": "Find: ", "document": ""}, "default_prompt_name": "query"} if len(modes) > 1 else {}
    )
    folder, model = save_sentences(tmp_path, family, modes, dense=bool(settings), **settings)
    texts = [*TEXTS, "long " * 40]
    with LLM(folder, max_num_tokens=32, world_size=ranks) as llm:
        assert (llm.report.mode, llm.report.max_seq_len) == (mode, 100), llm.report.fallback_reason
        vectors = llm.embed(texts, truncate=True)
        torch.testing.assert_close(vectors, model.encode(texts, convert_to_tensor=True), atol=1e-4, rtol=0)
        with pytest.raises(RequestError, match="only embeds"):
            llm.generate("a")
        llm.save(tmp_path / "artifact")
    with LLM(tmp_path / "artifact", max_num_tokens=32) as llm:
        torch.testing.assert_close(llm.embed(texts, truncate=True), vectors)
        if settings:
            expected = model.encode(TEXTS, prompt_name="document", convert_to_tensor=True)
            torch.testing.assert_close(llm.embed(TEXTS, prompt_name="document"), expected, atol=1e-4, rtol=0)


def test_what_a_checkpoint_needs_and_is_not_there_is_refused(checkpoint, tmp_path):
    folder, _ = save_sentences(tmp_path, "bert", ["mean"])
    with pytest.raises(OptionError, match="only embeds"):
        LLM(folder, speculative_config={"decoding_type": "NGram"})
    with pytest.raises(OptionError, match=r"speculative_model.*only embeds"):
        LLM(checkpoint, speculative_config={"decoding_type": "DraftTarget", "speculative_model": str(folder)})
    with pytest.raises(CheckpointError, match="chat template"):
        LLM(save_sentences(tmp_path / "chat", "qwen3", ["mean"], chat_template=tiny.TEMPLATE)[0])
    listed = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*listed, {"type": "x.LayerNorm", "path": "2_LayerNorm"}]))
    with pytest.raises(CheckpointError, match="Transformer, Pooling, LayerNorm"):
        LLM(folder)


def test_minilm_as_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, "", "A long day on the river. " * 60]
    with LLM(name) as llm:
        assert (llm.report.mode, llm.report.pytorch_ops) == ("graph", {})
        assert llm.report.no_prefix_reuse_reason == "every token depends on the whole text"
        vectors = llm.embed(texts, truncate=True)
    expected = SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True)
    assert cosine_similarity(vectors, expected).min() >= 0.9999
    torch.testing.assert_close(vectors, expected, atol=1e-5, rtol=0)
