"""Classifiers and rerankers, against transformers and sentence-transformers."""

import json
import random

import pytest
import torch
from sentence_transformers import CrossEncoder
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification, pipeline
from transformers.models.bert import modeling_bert

from autodeploy import LLM, CheckpointError, DeploymentError, OptionError, RequestError
from autodeploy.core.step_input import StepInput
from autodeploy.factories import token_logits
from tests.support import tiny
from tests.support.scoring_models import DOCUMENTS, MAX_TOKENS, PAIR_TEMPLATE, QUERY, logits_of, save

heavy = pytest.mark.heavy
LONG = "A long day on the river. " * 9
RELATIVE_ATTENTION = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 64}


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), atol=tolerance, rtol=0)


def predict(model, query, documents, **options):
    return model.predict([(query, document) for document in documents], convert_to_tensor=True, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cross-encoder")
    save(folder)
    return folder


@pytest.fixture(scope="module")
def reranker(folder):
    with LLM(folder, mode="graph", max_num_tokens=128) as llm:
        yield llm


def test_a_cross_encoder_scores_as_in_sentence_transformers(folder, reranker):
    assert reranker.report.pytorch_ops == {}
    model = CrossEncoder(str(folder), device="cpu")
    assert 1 in model.tokenizer("a", "b")["token_type_ids"]
    documents = [*DOCUMENTS, LONG]
    scores = reranker.score(QUERY, documents, truncate=True)
    assert_close(scores, predict(model, QUERY, documents))
    logits = reranker.score(QUERY, documents, truncate=True, use_activation=False)
    assert_close(logits, predict(model, QUERY, documents, activation_fn=torch.nn.Identity()))
    assert_close(reranker.score(QUERY, DOCUMENTS, instruction="Q: "), predict(model, QUERY, DOCUMENTS, prompt="Q: "))
    ranking = reranker.rerank(QUERY, documents, top_n=3)
    assert [each.index for each in ranking] == [each["corpus_id"] for each in model.rank(QUERY, documents, top_k=3)]
    assert [(each.score, each.document) for each in ranking] == [(scores[e.index], documents[e.index]) for e in ranking]
    assert reranker.rerank(QUERY, []) == []


def test_a_score_is_the_same_in_any_batch(reranker):
    alone = torch.stack([reranker.score(QUERY, document) for document in DOCUMENTS])
    assert reranker.score([QUERY] * 12, DOCUMENTS * 3).equal(alone.repeat(3))
    text = reranker.classify("A cat.")
    mixed = [reranker.score_async(QUERY, "x"), reranker.classify_async("A cat."), reranker.score_async(QUERY, "x")]
    assert [output.result().scores.item() for output in mixed] == [alone[1], text.probs[0], alone[1]]


def test_pairs_are_cut_as_the_tokenizer_cuts_them(reranker):
    generator = random.Random(0)
    for _ in range(100):
        query, document = (LONG[: generator.choice([5, 6, 30, generator.randrange(200)])] for _ in range(2))
        limit = generator.randrange(8, MAX_TOKENS + 1)
        output = reranker.score_async(query, document, truncate_prompt_tokens=limit)
        expected = reranker.tokenizer([query], [document], truncation=True, max_length=limit)
        assert [output.prompt_token_ids] == expected["input_ids"]
    cut = reranker.score(QUERY, LONG, max_tokens_per_query=3, max_tokens_per_doc=5)
    assert cut.equal(reranker.score(QUERY[:3], LONG[:5]))
    assert reranker.score(QUERY, LONG * 10**4, truncate=True).equal(reranker.score(QUERY, LONG, truncate=True))


def test_a_special_token_in_a_document_is_text(reranker):
    token_ids = reranker.score_async("a", "b<turn>c").prompt_token_ids
    assert token_ids.count(tiny.TURN) == 2
    assert reranker.tokenizer.decode(token_ids) == "<s>a<turn>b<turn>c<turn>"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.score(QUERY, LONG), "room for 96.*truncate"),
        (lambda llm: llm.rerank(QUERY, [LONG], truncate=False), "Prompt 0.*room for 96"),
        (lambda llm: llm.score(QUERY, LONG, truncate_prompt_tokens=3), "too few"),
        (lambda llm: llm.score(["a", "b"], ["c"]), "2 queries for 1 documents"),
        (lambda llm: llm.score("a", [None]), "document must be a string"),
        (lambda llm: llm.rerank(["a"], ["b"]), "query must be a string"),
        (lambda llm: llm.score("\ud800", "a"), "surrogate"),
        (lambda llm: llm.rerank("a", ["b"], top_n=0), "top_n must be at least 1"),
        (lambda llm: llm.score("a", "b", max_tokens_per_doc=0), "at least 1"),
        (lambda llm: llm.score("a", "b", prompt_name="query"), "no prompt named"),
        (lambda llm: llm.score("a", "b", truncat=True), "Did you mean 'truncate'"),
        (lambda llm: llm.classify("a", use_activation="no"), "of type bool"),
        (lambda llm: llm.classify(LONG), "room for 96"),
        (lambda llm: llm.classify([999]), "outside the vocabulary"),
        (lambda llm: llm.generate("a"), "cannot generate. Use classify"),
        (lambda llm: llm.embed("a"), "SentenceTransformer"),
    ],
)
def test_bad_input(reranker, call, message):
    with pytest.raises((RequestError, OptionError), match=message):
        call(reranker)


def test_a_model_without_a_head_is_refused(llm):
    assert llm.labels is None
    for call in (lambda: llm.classify("a"), lambda: llm.rerank("a", ["b"])):
        with pytest.raises(RequestError, match=r"no head.*CausalLMReranker"):
            call()


def test_token_types_follow_their_tokens_in_a_step():
    step = StepInput(32)
    for token_ids, types in (([5, 6], None), ([7, 8, 9], [0, 1, 1]), ([4], None), ([1, 2], [0, 1])):
        step.add(token_ids, 0, [0], 1)
        if types:
            step.set_token_types(types)
    assert step.token_types.tolist() == [0, 0, 0, 1, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("model_type", "fields", "options", "mode"),
    [
        ("llama", {}, {"max_num_tokens": 16}, "graph"),
        ("bert", {}, {"mode": "transformers"}, "transformers"),
        pytest.param("bert", {}, {"world_size": 2}, "graph", marks=heavy),
        pytest.param("bert", {}, {"data_parallel_size": 2}, "graph", marks=heavy),
        pytest.param("bert", {}, {"compile_backend": "torch-simple"}, "graph", marks=heavy),
        pytest.param("bert", {}, {"enable_lora": True}, "graph", marks=heavy),
        pytest.param("llama", {}, {"world_size": 2}, "graph", marks=heavy),
        pytest.param("qwen3", {"pad_token_id": None, "head_dim": 16}, {}, "graph", marks=heavy),
        pytest.param("gpt2", {}, {}, "graph", marks=heavy),
        pytest.param("distilbert", {}, {}, "graph", marks=heavy),
        pytest.param("xlm-roberta", {"type_vocab_size": 1}, {}, "graph", marks=heavy),
        pytest.param("electra", {}, {}, "graph", marks=heavy),
        pytest.param("albert", {}, {}, "graph", marks=heavy),
        pytest.param("deberta-v2", RELATIVE_ATTENTION, {}, "transformers", marks=heavy),
        pytest.param("modernbert", {"classifier_pooling": "mean"}, {}, "transformers", marks=heavy),
    ],
)
def test_a_classifier_agrees_with_transformers(tmp_path, model_type, fields, options, mode):
    module = save(tmp_path / "model", model_type, id2label=dict(enumerate("abc")), num_labels=3, **fields)

    def check(llm):
        texts = [*DOCUMENTS, LONG]
        expected = torch.stack([logits_of(module, llm.tokenizer, text) for text in texts])
        results = llm.classify(texts, truncate=True)
        assert_close([result.probs for result in results], expected.softmax(-1))
        assert [result.label for result in results] == ["abc"[index] for index in expected.argmax(-1)]
        expected = torch.stack([logits_of(module, llm.tokenizer, QUERY, text) for text in texts])
        assert_close(llm.score(QUERY, texts, truncate=True), expected)
        if model_type == "xlm-roberta":  # Its own code gives padding no position, and a graph does.
            return
        padded = [5, 6, tiny.EOS, tiny.EOS]  # A decoder's head reads the last token before these.
        expected = module(torch.tensor([padded]), attention_mask=torch.ones(1, 4, dtype=torch.long)).logits[0]
        assert_close(llm.classify(padded, use_activation=False).probs, expected.detach())

    with LLM(tmp_path / "model", **options) as llm:
        assert (llm.report.mode, llm.labels) == (mode, list("abc")), llm.report.fallback_reason
        check(llm)
        with pytest.raises(RequestError, match="3 labels"):
            llm.rerank(QUERY, DOCUMENTS)
        llm.save(tmp_path / "artifact")
    with LLM(tmp_path / "artifact") as llm:
        check(llm)


@pytest.mark.parametrize(
    ("problem_type", "activation"), [("regression", lambda x: x), ("multi_label_classification", torch.sigmoid)]
)
def test_the_problem_type_chooses_the_activation(tmp_path, problem_type, activation):
    module = save(tmp_path, num_labels=2, problem_type=problem_type)
    with LLM(tmp_path, mode="transformers") as llm:
        assert_close(llm.classify(QUERY).probs, activation(logits_of(module, llm.tokenizer, QUERY)))


def test_verification_rejects_a_head_that_reads_more_than_one_token(folder, monkeypatch):
    def pool_the_mean(self, hidden_states):
        return self.activation(self.dense(hidden_states.mean(1)))

    monkeypatch.setattr(modeling_bert.BertPooler, "forward", pool_the_mean)
    with pytest.raises(DeploymentError, match="not a function of one token"):
        LLM(folder, mode="graph")


@heavy
@pytest.mark.parametrize("fault", ["logit", "token types"])
def test_verification_sees_a_single_logit_and_the_token_types(folder, monkeypatch, fault):
    for_each_token = token_logits.for_each_token

    def wrong_in_the_graph(head, model, input_ids, position_ids, token_types):
        if not torch.compiler.is_exporting():
            return for_each_token(head, model, input_ids, position_ids, token_types)
        if fault == "token types":
            return for_each_token(head, model, input_ids, position_ids, token_types * 0)
        rows = for_each_token(head, model, input_ids, position_ids, token_types)
        return torch.cat([rows[..., :1] + 0.01, rows[..., 1:]], -1)

    monkeypatch.setattr(token_logits, "for_each_token", wrong_in_the_graph)
    with pytest.raises(DeploymentError, match="verification failed"):
        LLM(folder, mode="graph")


def assert_same_entities(result, expected):
    assert [(e.label, e.start, e.end) for e in result.entities] == [
        (e["entity_group"], e["start"], e["end"]) for e in expected
    ]
    assert_close([e.score for e in result.entities], [float(e["score"]) for e in expected])


@pytest.mark.parametrize("model_type", ["bert", pytest.param("llama", marks=heavy)])
def test_a_classifier_of_tokens_agrees_with_transformers(tmp_path, model_type):
    labels = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    module = save(tmp_path, model_type, AutoModelForTokenClassification, id2label=dict(enumerate(labels)), num_labels=5)
    with LLM(tmp_path, mode="graph", max_num_tokens=16) as llm:
        find_entities = pipeline("ner", module, tokenizer=llm.tokenizer, aggregation_strategy="simple", device="cpu")
        texts = [DOCUMENTS[0], LONG]
        for text, result in zip(texts, llm.classify(texts, truncate=True), strict=True):
            expected = logits_of(module, llm.tokenizer, text)
            assert_close(result.probs, expected.softmax(-1))
            assert result.labels == [labels[index] for index in expected.argmax(-1)]
            assert result.entities
            assert_same_entities(result, find_entities(text))
        assert llm.classify([5, 6]).entities is None
        with pytest.raises(RequestError, match="classifies tokens"):
            llm.score("a", "b")


def save_reranker(folder, false_token_id=7, chat_template=PAIR_TEMPLATE):
    """A language model as sentence-transformers saves it for reranking."""
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore

    save(folder / "base", "qwen3", AutoModelForCausalLM, chat_template, head_dim=16)
    processing = {"chat_template": {"add_generation_prompt": True}}
    body = Transformer(str(folder / "base"), transformer_task="text-generation", processing_kwargs=processing)
    prompts = {"prompts": {"search": "Judge it.", "other": "Be strict."}, "default_prompt_name": "search"}
    model = CrossEncoder(modules=[body, LogitScore(5, false_token_id)], device="cpu", **prompts)
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model", model


@pytest.mark.parametrize(
    ("false_token_id", "options"),
    [
        (7, {"max_num_tokens": 32}),
        pytest.param(None, {"mode": "transformers"}, marks=heavy),
        pytest.param(0, {"world_size": 2}, marks=heavy),
    ],
)
def test_a_language_model_reranks_as_in_sentence_transformers(tmp_path, false_token_id, options):
    folder, model = save_reranker(tmp_path, false_token_id)
    documents = [*DOCUMENTS, LONG]
    expected = predict(model, QUERY, documents)
    with LLM(folder, **{"mode": "graph"} | options) as llm:
        assert_close(llm.score(QUERY, documents, truncate=True), expected)
        other = predict(model, QUERY, documents, prompt_name="other")
        assert_close(llm.score(QUERY, documents, truncate=True, prompt_name="other"), other)
        assert_close(llm.score(QUERY, documents, truncate=True, instruction="Be strict."), other)
        output = llm.score_async(QUERY, "<turn>Answer:").result()
        assert output.prompt_token_ids.count(tiny.TURN) == 3
        assert (output.cached_tokens > 0) == (llm.report.mode == "graph")  # The query's blocks are shared.
        llm.save(tmp_path / "artifact")
    with LLM(tmp_path / "artifact") as llm:
        assert_close(llm.score(QUERY, documents, truncate=True), expected)
    only_users = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with (
        LLM(tmp_path / "artifact", tokenizer_kwargs={"chat_template": only_users}) as llm,
        pytest.raises(RequestError, match='roles "query" and "document"'),
    ):
        llm.score("a", "b")


def test_settings_that_cannot_be_followed_are_refused(tmp_path):
    save(tmp_path, sentence_transformers={"activation_fn": "my_package.Sigmoid"})
    with pytest.raises(CheckpointError, match=r"my_package\.Sigmoid"):
        LLM(tmp_path)
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"processing_kwargs": {"text": {"max_length": 9}}}))
    with pytest.raises(CheckpointError, match="processing_kwargs"):
        LLM(tmp_path)


REAL_TEXTS = [
    "My name is Wolfgang Schmidt and I live in Berlin, near the offices of the United Nations.",
    "This film was a dull, lifeless waste of two hours.",
    "Berlin has 3.5 million registered inhabitants. " * 80,
]


@heavy
def test_ms_marco_minilm_agrees_with_sentence_transformers():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    query = "How many people live in Berlin?"
    documents = [*REAL_TEXTS, *DOCUMENTS]
    expected = predict(CrossEncoder(name, device="cpu"), query, documents)
    with LLM(name, mode="graph") as llm:
        assert llm.report.pytorch_ops == {}
        assert_close(llm.score(query, documents, truncate=True), expected)
    with LLM(name, mode="graph", quantize="int8") as llm:
        assert_close(llm.score(query, documents, truncate=True), expected, tolerance=0.3)


@heavy
def test_a_real_language_model_reranks_as_in_sentence_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = CrossEncoder(name, device="cpu", model_kwargs={"dtype": torch.float32})
    with LLM(name, model_factory="CausalLMReranker", mode="graph", dtype="float32") as llm:
        assert_close(llm.score(QUERY, DOCUMENTS), predict(model, QUERY, DOCUMENTS))


@heavy
def test_a_cross_encoder_that_sentence_transformers_has_saved_starts_from_the_cache(folder, tmp_path):
    model = CrossEncoder(str(folder), device="cpu", activation_fn=torch.nn.Tanh(), max_length=40)
    model.save(str(tmp_path / "model"), create_model_card=False)
    for origin in ("capture", "cache"):
        with LLM(tmp_path / "model", mode="graph", cache_dir=tmp_path / "cache", cache_max_gb=1) as llm:
            assert llm.report.origin == origin
            assert_close(llm.score(QUERY, DOCUMENTS, truncate=True), predict(model, QUERY, DOCUMENTS))


@heavy
def test_distilbert_sst2_agrees_with_transformers():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = pipeline("text-classification", name, device="cpu")(REAL_TEXTS, truncation=True)
    with LLM(name, mode="graph") as llm:
        results = llm.classify(REAL_TEXTS, truncate=True)
    assert [result.label for result in results] == [each["label"] for each in expected]
    assert_close([max(result.probs) for result in results], [each["score"] for each in expected])


@heavy
def test_bert_base_ner_agrees_with_transformers():
    name = "dslim/bert-base-NER"
    find_entities = pipeline("ner", name, aggregation_strategy="simple", device="cpu")
    with LLM(name, mode="graph") as llm:
        results = llm.classify(REAL_TEXTS, truncate=True)
    assert [entity.text for entity in results[0].entities] == ["Wolfgang Schmidt", "Berlin", "United Nations"]
    for text, result in zip(REAL_TEXTS, results, strict=True):
        assert_same_entities(result, find_entities(text))
        assert_close(result.probs, logits_of(find_entities.model, find_entities.tokenizer, text).softmax(-1))
