"""The routes that rerank, score and classify."""

import sys

import pytest
from transformers import AutoModelForTokenClassification

from autodeploy import LLM
from tests.support import jobs, server
from tests.support.paths import EXAMPLES
from tests.support.scoring_models import DOCUMENTS, QUERY, save

LONG = "A long day on the river. " * 9


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cross-encoder")
    save(folder)
    with LLM(folder, max_batch_size=2) as llm:
        yield llm


@pytest.fixture(scope="module")
def served(reranker):
    with server.thread(reranker, api_key="secret", served_model_name="tiny") as served:
        yield served


def test_rerank_in_the_shape_of_jina(reranker, served):
    documents = [*DOCUMENTS, LONG]
    reply = served.post("/v1/rerank", model="tiny", query=QUERY, documents=[*DOCUMENTS, {"text": LONG}], top_n=4)
    assert reply["results"] == [
        {"index": each.index, "relevance_score": each.score, "document": {"text": each.document}}
        for each in reranker.rerank(QUERY, documents, top_n=4)
    ]
    lengths = [len(reranker.score_async(QUERY, text, truncate=True).prompt_token_ids) for text in documents]
    assert (reply["model"], reply["usage"]["total_tokens"]) == ("tiny", sum(lengths))
    results = served.post("/rerank", query=QUERY, documents=DOCUMENTS, return_documents=False)["results"]
    assert [result.keys() for result in results] == [{"index", "relevance_score"}] * len(DOCUMENTS)


@pytest.mark.heavy
def test_rerank_with_the_client_of_cohere(reranker, served):
    import cohere

    options = {"api_key": "secret", "base_url": served.url, "httpx_client": served.http}
    request = {"model": "tiny", "query": QUERY, "documents": DOCUMENTS, "top_n": 2}
    reply = cohere.Client(**options).rerank(**request, return_documents=True)
    expected = reranker.rerank(QUERY, DOCUMENTS, top_n=2)
    assert [(r.index, r.relevance_score, r.document.text) for r in reply.results] == [
        (each.index, each.score, each.document) for each in expected
    ]
    reply = cohere.ClientV2(**options).rerank(**request, max_tokens_per_doc=4)
    expected = reranker.rerank(QUERY, DOCUMENTS, top_n=2, max_tokens_per_doc=4)
    assert [(r.index, r.relevance_score) for r in reply.results] == [(each.index, each.score) for each in expected]
    assert reply.meta.tokens.input_tokens > 0
    with pytest.raises(cohere.BadRequestError, match="rank_fields"):
        cohere.Client(**options).rerank(**request, rank_fields=["title"])


@pytest.mark.parametrize(("first", "second"), [("queries", "documents"), ("text_1", "text_2"), ("queries", "items")])
def test_score(reranker, served, first, second):
    data = served.post("/v1/score", **{first: QUERY, second: DOCUMENTS})["data"]
    scores = reranker.score(QUERY, DOCUMENTS).tolist()
    assert data == [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
    (item,) = served.post("/score", **{first: [QUERY], second: "x"}, use_activation=False)["data"]
    assert item["score"] == reranker.score(QUERY, "x", use_activation=False)


def test_classify(reranker, served):
    (item,) = served.post("/classify", input=QUERY)["data"]
    assert item == {"index": 0, "label": "LABEL_0", "probs": reranker.classify(QUERY).probs, "num_classes": 1}
    assert served.http.get("/health_generate").status_code == 200


def test_classify_tokens(tmp_path):
    save(tmp_path, auto_class=AutoModelForTokenClassification, num_labels=3)
    with LLM(tmp_path, mode="transformers") as llm, server.thread(llm) as served:
        (item,) = served.post("/classify", input=[QUERY])["data"]
        expected = llm.classify(QUERY)
        assert (item["labels"], item["probs"]) == (expected.labels, expected.probs)
        assert item["offsets"][:3] == [[0, 0], [0, 1], [1, 2]]
        assert item["entities"] == [vars(entity) for entity in expected.entities]
        assert served.http.get("/health_generate").status_code == 200
        assert "3 labels" in served.post("/v1/score", 400, queries="a", documents="b")["message"]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/rerank", {"query": "a", "documents": []}, "nothing to score"),
        ("/v1/rerank", {"query": "a", "documents": ["b"] * 2049}, "at most 2,048"),
        ("/v1/rerank", {"query": "a", "documents": [{"title": "b"}]}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": [{"text": "b", "image": "c"}]}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "max_chunks_per_doc": 3}, "Split a long document"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        ("/v1/rerank", {"query": "a", "documents": ["\ud800"]}, "surrogate"),
        ("/v1/score", {"queries": "a", "documents": LONG}, "truncate"),
        ("/v1/score", {"queries": ["a", "b"], "documents": ["c"]}, "2 queries for 1"),
        ("/classify", {"input": []}, "empty"),
        ("/classify", {"input": "a", "add_special_tokens": False}, "add_special_tokens"),
        ("/v1/embeddings", {"input": "a"}, "classifies or scores"),
        ("/v1/completions", {"prompt": "a"}, "cannot generate"),
    ],
)
def test_bad_requests(served, path, body, message):
    assert message in served.post(path, 400, **body)["message"]


@pytest.mark.heavy
def test_the_example_of_retrieval():
    with server.process(f"--models={EXAMPLES / 'retrieval.yaml'}") as served:
        output = jobs.succeeds(sys.executable, EXAMPLES / "retrieval.py", served.url)
    assert "Nearest: Many people ask" in output
    assert "Most relevant: The German capital" in output
    assert "3.7 million" in output.partition("Answer:")[2]
