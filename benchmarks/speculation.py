"""Speculative against plain decoding. Usage: python speculation.py {ngram,suffix,model}.

See docs/reference/performance.md.

Both engines stay loaded and take turns. A time covers the whole request, with a prompt that no cache has seen, and a
ratio is the median over rounds.
"""

import argparse
import itertools
import statistics
import time
from dataclasses import replace

from autodeploy import LLM, SamplingParams

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
PASSAGE = (
    "The lighthouse on the northern cape was built in 1874, after three ships had been lost there in a single winter."
    " Its first keeper, Thomas Reed, climbed the ninety steps every evening to light the lamp, and wrote the weather"
    " into a book that is still kept in the village hall. When the harbour closed, the fishing families moved inland,"
    " and the road to the cape slowly vanished under heather. Today the lamp is electric and nobody lives beside it,"
    " but walkers still stop at the gate to watch the beam sweep over the water."
)
CODE = '''def summarise(rows):
    """Returns the count, the mean and the largest price of the rows."""
    prices = [row["price"] for row in rows if row["price"] is not None]
    if not prices:
        return {"count": 0, "mean": None, "largest": None}
    total = sum(prices)
    return {"count": len(prices), "mean": total / len(prices), "largest": max(prices)}
'''
TASKS = {
    "copy": f"Repeat the following text exactly, word for word.\n\n{PASSAGE}",
    "edit": f"Rename the function summarise to describe in this code. Give the whole code.\n\n```python\n{CODE}```",
    # Separate requests under one salt, whose answers resemble one another and not their prompts. The first is cold.
    "agent": [
        f"Write only a Python function that reads the file {name}.json, and handles a missing file and bad JSON."
        for name in ("orders", "users", "prices", "stock")
    ],
    # With `no_repeat_ngram_size=3` no match may go on, so every draft is rejected.
    "rejected": f"Repeat the following text exactly, word for word.\n\n{PASSAGE}",
    "story": "Write a short story about a girl who finds an old map in her grandmother's attic.",
    "essay": "Explain why the seasons change, and how that affects life on Earth.",
}
_salts = map(str, itertools.count())


def run(llm: LLM, task: str, params: SamplingParams) -> tuple[float, list[int]]:
    began = time.perf_counter()
    salt = next(_salts)
    turns = TASKS[task]
    if task == "rejected":
        params = replace(params, no_repeat_ngram_size=3, ignore_eos=True)
    token_ids = []
    for turn in [turns] if isinstance(turns, str) else turns:
        prompt = {"messages": [{"role": "user", "content": turn}]}
        token_ids += llm.generate(prompt, params, use_tqdm=False, cache_salt=salt).outputs[0].token_ids
    return time.perf_counter() - began, token_ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafts", choices=("ngram", "suffix", "model"))
    parser.add_argument("--model")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--max-draft-len", type=int)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    model, config = {
        "ngram": (SMALL, {"decoding_type": "NGram", "max_draft_len": 8}),
        "suffix": (LARGE, {"decoding_type": "Suffix"}),
        "model": (MEDIUM, {"decoding_type": "DraftTarget", "speculative_model": SMALL}),
    }[args.drafts]
    model = args.model or model
    if args.max_draft_len:
        config |= {"max_draft_len": args.max_draft_len}
    plain = LLM(model, mode="graph", max_seq_len=1024)
    speculative = LLM(model, mode="graph", max_seq_len=1024, speculative_config=config)
    params = SamplingParams(max_tokens=args.tokens, temperature=args.temperature, seed=0)
    for llm in (plain, speculative):
        run(llm, "story", SamplingParams(max_tokens=8))
    print(f"{model}, {plain.report.mode} mode, {plain.report.threads} threads; {speculative.report.speculation}\n")
    print("| task | tokens | same | plain tokens/s | times as fast | lowest, highest | accepted of drafted |")
    print("|---" * 7 + "|")
    for task in args.tasks:
        seconds = {plain: [], speculative: []}
        answers = set()
        for number in range(args.rounds):
            speculative.get_stats(0)
            for llm in (plain, speculative) if number % 2 else (speculative, plain):
                elapsed, token_ids = run(llm, task, params)
                seconds[llm].append(elapsed)
                answers.add(tuple(token_ids))
        steps = [step["specDecodingStats"] for step in speculative.get_stats(0)]
        accepted, drafted = (sum(step[name] for step in steps) for name in ("numAcceptedTokens", "numDraftTokens"))
        ratios = [without / own for without, own in zip(*seconds.values(), strict=True)]
        print(
            f"| {task} | {len(token_ids)} | {'yes' if len(answers) == 1 else 'no'}"
            f" | {len(token_ids) / statistics.median(seconds[plain]):.1f} | {statistics.median(ratios):.2f}"
            f" | {min(ratios):.2f}, {max(ratios):.2f} | {accepted} of {drafted} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
