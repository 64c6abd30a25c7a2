"""Has a model write the text that it is calibrated on, for `autodeploy build --calibrate`."""

from itertools import cycle, islice
from typing import Any

import autodeploy
from autodeploy.config.sampling_params import SamplingParams
from autodeploy.errors import OptionError
from autodeploy.loader.calibration import NUM_PIECES, PIECE_TOKENS

_OPENINGS = (
    "The history of the",
    "In a statement on Tuesday,",
    "Chapter 1\n\nIt was",
    "Abstract. We study",
    "import os\nimport sys\n",
    "#include <stdio.h>\n",
    "She was born in",
    "The album was released in",
    "Problem 3. Let",
    "export function",
)
_QUESTIONS = (
    "Explain a scientific idea of your choice.",
    "Write a Python class, and show how to use it.",
    "Plan a week's trip, and give the plan as JSON.",
    "Make up a word problem, and solve it step by step.",
    "Write an email that asks a colleague for help.",
    "Tell a short story in French or in Chinese.",
)


def write_calibration_text(llm_options: dict[str, Any]) -> str:
    """Returns prose, code and chats that the model has sampled. It runs in int8, which loses next to nothing."""
    int8_options: dict[str, Any] = llm_options | {"quantize": "int8", "max_seq_len": None, "max_input_len": None}
    with autodeploy.LLM(**int8_options) as llm:
        if llm.only_embeds:
            raise OptionError(f"{llm.args.model!r} only embeds, and cannot write. Name a file after --calibrate.")
        prompts: list[Any] = list(_OPENINGS)
        if getattr(llm.tokenizer, "chat_template", None):
            prompts += [{"messages": [{"role": "user", "content": question}]} for question in _QUESTIONS]
        params = [
            SamplingParams(
                max_tokens=PIECE_TOKENS,
                temperature=1.0,
                top_p=0.95,
                seed=seed,
                ignore_eos=True,
                skip_special_tokens=False,
                exclude_input_from_output=False,
            )
            for seed in range(NUM_PIECES)
        ]
        results = llm.generate(list(islice(cycle(prompts), NUM_PIECES)), params)
    return "\n".join(result.outputs[0].text for result in results)
