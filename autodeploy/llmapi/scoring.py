"""The methods of `LLM` that classify texts, and score and rerank pairs of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from autodeploy.config.llm_args import LlmArgs
from autodeploy.config.lora_request import LoRARequest
from autodeploy.core.outputs import EngineOutput
from autodeploy.engine.request import Request, RequestBuilder
from autodeploy.errors import InvalidRequestError
from autodeploy.inputs.embedding import length_limit, tokens_and_pool
from autodeploy.inputs.pairs import PairEncoder
from autodeploy.inputs.scoring import (
    ClassifyParams,
    ScoreParams,
    as_texts,
    check_one_label,
    make_pairs,
    token_offsets,
)
from autodeploy.llmapi.batches import as_batch
from autodeploy.llmapi.result import OutputQueue
from autodeploy.llmapi.scoring_output import RankedDocument, ScoringOutput, rank
from autodeploy.utils.fork import OwningProcess
from autodeploy.utils.lazy_torch import torch

if TYPE_CHECKING:
    from torch import Tensor

    from autodeploy.ops.lora import Adapter
    from autodeploy.ops.pooling import Head, Pooling

_Prepared = tuple[Request, ScoringOutput]


class ScoringMixin:
    """The part of `TorchLLM` for classifiers and rerankers. docs/features/retrieval.md lists the options."""

    if TYPE_CHECKING:  # What it uses of `TorchLLM`.
        args: LlmArgs
        tokenizer: Any
        _builder: RequestBuilder
        _process: OwningProcess
        _request_ids: Iterator[int]

        def _run_all(
            self, jobs: Sequence[Callable[[], Any]], is_batch: bool, use_tqdm: bool, return_errors: bool
        ) -> list[Any]: ...
        def _enqueue(self, requests: list[Request]) -> None: ...
        def _adapter(self, lora: Any) -> Adapter | None: ...
        def _abort(self, request_id: int) -> None: ...

    @property
    def labels(self) -> list[str] | None:
        """The classes of a classifier, in the order of its scores. A reranker has one, and other models give None."""
        pooling = self._builder.pooling
        return list(pooling.head.labels) if pooling and pooling.head else None

    def classify(
        self,
        inputs: str | Sequence[int] | Sequence[str | Sequence[int]],
        *,
        lora_request: LoRARequest | None = None,
        use_tqdm: bool = False,
        return_errors: bool = False,
        **options: Any,
    ) -> Any:
        """Classifies one text or a list of texts, or their tokens, and waits for the results.

        Args:
            inputs: A text or its token ids, or a list of those.
            lora_request: The LoRA adapter to use.
            use_tqdm: Whether to show a progress bar.
            return_errors: Whether a text that fails gives its error in place of a result, while the rest finish.
            **options: `use_activation`, `truncate` and `truncate_prompt_tokens`.

        Returns:
            A `Classification`, or a `TokenClassification` from a classifier of tokens. For a list, a list of those.

        Raises:
            RequestError: If the model has no such head, or a text fails and `return_errors` is not set.
        """
        self._require_head()
        texts, is_batch = as_batch(inputs)
        params = ClassifyParams.of(options)
        jobs = [partial(self._prepare_text, text, params, lora_request) for text in texts]
        outputs = self._run_all(jobs, is_batch, use_tqdm, return_errors)
        results = [output.classification if isinstance(output, ScoringOutput) else output for output in outputs]
        return results if is_batch else results[0]

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        lora_request: LoRARequest | None = None,
        use_tqdm: bool = False,
        **options: Any,
    ) -> Tensor:
        """Scores pairs of texts as sentence-transformers' `CrossEncoder.predict` does, and waits for the scores.

        Args:
            queries: One query for all documents, or a list with one for each.
            documents: A document, or a list of them.
            lora_request: The LoRA adapter to use.
            use_tqdm: Whether to show a progress bar.
            **options: Those of `classify`, and `instruction`, `prompt_name`, `max_tokens_per_query` and
                `max_tokens_per_doc`.

        Returns:
            A float32 score for each pair, or a row for each if the model has several labels. Two plain strings give
            one pair's score or row.

        Raises:
            RequestError: If the model cannot score pairs, or a pair fails.
        """
        _, head = self._require_head(for_pairs=True)
        params = ScoreParams.of(options)
        pairs = make_pairs(as_texts(queries), as_texts(documents))
        is_batch = not (isinstance(queries, str) and isinstance(documents, str))
        jobs = [partial(self._prepare_pair, query, document, params, lora_request) for query, document in pairs]
        rows = [output.scores for output in self._run_all(jobs, is_batch, use_tqdm, return_errors=False)]
        scores = torch.stack(rows) if rows else torch.empty(0, len(head.labels))
        scores = scores.squeeze(1)
        return scores if is_batch else scores[0]

    def rerank(
        self, query: str, documents: Sequence[str], top_n: int | None = None, **options: Any
    ) -> list[RankedDocument]:
        """Sorts documents by their score for a query. Those with equal scores keep their order.

        Args:
            query: What the documents are to answer.
            documents: The texts to sort.
            top_n: How many of the best to return. The default is all.
            **options: The keywords of `score`. Here `truncate` is on by default.

        Raises:
            RequestError: If the model has no single score for a pair, or a pair fails.
        """
        _, head = self._require_head(for_pairs=True)
        check_one_label(head.labels)
        if top_n is not None and not (type(top_n) is int and top_n > 0):
            raise InvalidRequestError(f"top_n must be at least 1, not {top_n!r}.")
        documents = as_texts(documents)
        options.setdefault("truncate", True)
        scores = self.score([query], documents, **options).tolist()
        return rank(documents, scores, top_n)

    def classify_async(
        self, inputs: str | Sequence[int], *, lora_request: LoRARequest | None = None, **options: Any
    ) -> ScoringOutput:
        """Starts to classify one text, and returns its handle at once. The arguments are those of `classify`."""
        return self._submit(partial(self._prepare_text, inputs, ClassifyParams.of(options), lora_request))

    def score_async(
        self, query: str, document: str, *, lora_request: LoRARequest | None = None, **options: Any
    ) -> ScoringOutput:
        """Starts to score one pair, and returns its handle at once. The keywords are those of `score`."""
        return self._submit(partial(self._prepare_pair, query, document, ScoreParams.of(options), lora_request))

    def _submit(self, prepare: Callable[[], _Prepared]) -> ScoringOutput:
        self._process.check()
        request, output = prepare()
        self._enqueue([request])
        return output

    def _require_head(self, for_pairs: bool = False) -> tuple[Pooling, Head]:
        pooling = self._builder.pooling
        model = self._builder.config.model
        if not (pooling and pooling.head):
            raise InvalidRequestError(
                f"{model!r} has no head that classifies or scores. Load a classifier or a cross-encoder, or a language"
                ' model that was trained to rerank with model_factory="CausalLMReranker".'
            )
        if for_pairs and pooling.head.reads == "all":
            raise InvalidRequestError(f"{model!r} classifies tokens, and has no score for a pair. Use classify().")
        return pooling, pooling.head

    @cached_property
    def _pair_encoder(self) -> PairEncoder:
        if self.tokenizer is None:
            raise InvalidRequestError("A pair needs a tokenizer. Start without skip_tokenizer_init.")
        pooling, _ = self._require_head()
        return PairEncoder(self.tokenizer, pooling, self._builder.max_embedding_tokens, self.args.allow_special_tokens)

    def _prepare_text(self, text: Any, params: ClassifyParams, lora: Any) -> _Prepared:
        pooling, head = self._require_head()
        limit = length_limit(self._builder.max_embedding_tokens, params.truncate, params.truncate_prompt_tokens)
        token_ids, _ = tokens_and_pool(text, self.tokenizer, replace(pooling, default_prompt=None), *limit)
        activation = head.label_activation if params.use_activation else None
        request, output = self._prepare_tokens(token_ids, None, activation, lora)
        if isinstance(text, str):
            output.prompt = text
            if head.reads == "all":
                output.offsets = token_offsets(self.tokenizer, text, len(token_ids))
        return request, output

    def _prepare_pair(self, query: Any, document: Any, params: ScoreParams, lora: Any) -> _Prepared:
        pooling, head = self._require_head(for_pairs=True)
        instruction = params.instruction_for(pooling)
        limits = params.limits(self._builder.max_embedding_tokens)
        token_ids, token_types = self._pair_encoder.encode(query, document, instruction, limits)
        if head.num_token_types == 1 or not self._builder.is_bidirectional:
            token_types = None
        elif token_types and max(token_types) >= head.num_token_types:
            raise InvalidRequestError("The tokenizer gives more token types than the model has. Use the model's own.")
        activation = head.score_activation if params.use_activation else None
        return self._prepare_tokens(token_ids, token_types, activation, lora)

    def _prepare_tokens(
        self, token_ids: list[int], token_types: list[int] | None, activation: str | None, lora: Any
    ) -> _Prepared:
        _, head = self._require_head()
        queue = OutputQueue()

        def send(update: EngineOutput) -> None:
            if update.embedding is not None:
                update = replace(update, embedding=head.finish(update.embedding, activation))
            queue.put(update)

        request = self._builder.build_embedding(
            next(self._request_ids), token_ids, head.start(token_ids), send, self._adapter(lora), token_types
        )
        output = ScoringOutput(request.id, None, token_ids, 1, queue, self._abort)
        output.labels = head.labels
        return request, output
