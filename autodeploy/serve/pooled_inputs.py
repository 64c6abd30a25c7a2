"""Runs the many inputs of one HTTP request that embeds, classifies or scores."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from autodeploy.serve.conversation import LONG_TEXT
from autodeploy.serve.generation import Generation
from autodeploy.serve.service import Service

T = TypeVar("T")


async def run_inputs(
    service: Service,
    model: str | None,
    inputs: Sequence[T],
    submit: Callable[[Generation, T], None],
    length: Callable[[T], int],
) -> Generation:
    """Submits the inputs, and returns once all have finished.

    One batch runs while the next is prepared. So many inputs neither fill the queue nor keep others waiting in it.

    Args:
        service: The model's service.
        model: The model or adapter that the request names.
        inputs: The texts, or the pairs of texts.
        submit: Passes one of them to the LLM. It is called in a thread.
        length: Gives the characters or tokens of one.
    """
    batch_size = max(1, min(service.batch_size, service.capacity // 2))
    generation = service.admit(min(len(inputs), 2 * batch_size, service.capacity), model)

    def submit_all(batch: Sequence[T]) -> None:
        for item in batch:
            submit(generation, item)

    for start in range(0, len(inputs), batch_size):
        batch = inputs[start : start + batch_size]
        is_slow = sum(map(length, batch)) >= LONG_TEXT
        await service.run_in_thread(partial(submit_all, batch), is_slow)
        await generation.wait_for(start)
    await generation.wait_for(len(inputs))
    return generation
