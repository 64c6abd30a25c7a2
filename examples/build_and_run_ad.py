"""Deploys a model, prompts it and times it, with the dotted options of TensorRT-LLM's script of this name.

Usage: build_and_run_ad.py --model MODEL [--SECTION.OPTION VALUE ...] [--yaml-extra FILE ...] [--dry-run]

A value is read as JSON if it is JSON, and else as text. Several values make a list, and no value means true.
"""

import json
import statistics
import sys
from dataclasses import fields
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, ValidationError

from autodeploy import LLM, LlmArgs, SamplingParams
from autodeploy.cli.bench import seconds
from autodeploy.config.sources import merged, normalize_aliases, read_yaml
from autodeploy.errors import AutoDeployError, OptionError, suggestion

SAMPLING = {"max_tokens": 100, "top_k": 200, "temperature": 1.0}
QUERIES = ["The tides are caused by", "A good loaf of bread needs", "The longest river in Africa is"]


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class Prompt(BaseModel, extra="forbid"):
    batch_size: PositiveInt = Field(2, description="how many prompts run; the queries are repeated or cut to fit")
    queries: Annotated[list[Any], BeforeValidator(as_list)] = Field(
        QUERIES, min_length=1, description='texts, or chats as {"messages": [...]}'
    )
    sp_kwargs: dict[str, Any] = Field(SAMPLING, description="any field of SamplingParams: --prompt.sp-kwargs.seed 1")


class Benchmark(BaseModel, extra="forbid"):
    enabled: bool = Field(False, description="time batches of random prompts")
    num: PositiveInt = Field(10, description="timed runs, after one to warm up")
    bs: PositiveInt = Field(1, description="prompts in a run")
    isl: PositiveInt = Field(2048, description="tokens in a prompt")
    osl: PositiveInt = Field(128, description="tokens in an answer")
    store_results: bool = Field(False, description="write the answers and the times as JSON")
    results_path: Path = Field(Path("benchmark_results.json"), description="where to write them")


class Experiment(BaseModel, extra="forbid"):
    model: str | None = Field(None, description="a Hub name or a folder; short for --args.model")
    args: dict[str, Any] = Field({}, description="any option of LLM: --args.model-kwargs.num-hidden-layers 2")
    prompt: Prompt = Field(default_factory=Prompt.model_construct)
    benchmark: Benchmark = Field(default_factory=Benchmark.model_construct)
    yaml_extra: list[str] = Field([], description="files with these options; later ones win, and flags beat them all")
    dry_run: bool = Field(False, description="check and print the options, and load nothing")


def flags(section: type[BaseModel] = Experiment, prefix: str = "--") -> dict[str, str | None]:
    """Each flag with its description."""
    found: dict[str, str | None] = {}
    for name, field in section.model_fields.items():
        flag = prefix + name.replace("_", "-")
        default = field.get_default(call_default_factory=True)
        found |= flags(type(default), f"{flag}.") if isinstance(default, BaseModel) else {flag: field.description}
    return found


def read_value(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def read_flags(words: list[str]) -> dict[str, Any]:
    """`--a.b-c 1` gives {"a": {"b_c": 1}}. The keys are open-ended, so no parser can be told them beforehand."""
    given: list[tuple[str, list[Any]]] = []
    for word in words:
        if word.startswith("--"):
            name, has_value, text = word[2:].partition("=")
            given.append((name, [read_value(text)] if has_value else []))
        elif given:
            given[-1][1].append(read_value(word))
        else:
            raise OptionError(f"{word!r} follows no option. Name the model with --model.")
    options: dict[str, Any] = {}
    for name, values in given:
        value: Any = values[0] if len(values) == 1 else values or True
        for key in reversed(name.replace("-", "_").split(".")):
            value = {key: value}
        options = merged(options, value)
    return options


def configure(words: list[str]) -> Experiment:
    given = read_flags(words)
    options = dict[str, Any]({"prompt": {"sp_kwargs": SAMPLING}})
    paths = [str(path) for path in as_list(given.pop("yaml_extra", []))]
    for layer in [*map(read_yaml, paths), given]:
        if "yaml_extra" in layer:
            raise OptionError("One file cannot include another. List both after --yaml-extra.")
        if isinstance(layer.get("args"), dict):
            layer["args"] = normalize_aliases(layer["args"])
        options = merged(merged(options, layer), {"args": {"model": layer["model"]}} if "model" in layer else {})
    try:
        config = Experiment(**options, yaml_extra=paths)
    except ValidationError as error:
        raise OptionError(" ".join(map(explain, error.errors()))) from None
    known = [field.name for field in fields(SamplingParams)]
    if unknown := [name for name in config.prompt.sp_kwargs if name not in known]:
        raise OptionError(f"Unknown sampling parameter {unknown[0]!r}.{suggestion(unknown[0], known)}")
    args = LlmArgs(**config.args)
    benchmark = config.benchmark
    config.model = args.model
    config.prompt.queries = list(islice(cycle(config.prompt.queries), config.prompt.batch_size))
    if benchmark.enabled:
        needs = {"max_batch_size": benchmark.bs, "max_seq_len": benchmark.isl + benchmark.osl}
        config.args |= {name: size for name, size in needs.items() if (getattr(args, name) or size) < size}
    return config


def explain(error: Any) -> str:
    flag = "--" + ".".join(map(str, error["loc"])).replace("_", "-")
    if error["type"] == "extra_forbidden":
        return f"Unknown option {flag}.{suggestion(flag, flags())}"
    return f"Option {flag}={error['input']!r}: {error['msg']}."


def measure(llm: LLM, benchmark: Benchmark) -> dict[str, Any]:
    if benchmark.isl + benchmark.osl > llm.report.max_seq_len:
        raise OptionError(f"--benchmark.isl and --benchmark.osl exceed max_seq_len={llm.report.max_seq_len} together.")
    _, *times = [seconds(llm, benchmark.bs, benchmark.isl, benchmark.osl) for _ in range(1 + benchmark.num)]
    mean = statistics.mean(times)
    rate = benchmark.bs * benchmark.osl / mean
    print(f"Benchmark: {mean * 1000:.1f} ms a batch and {rate:.1f} tokens/s out, as the mean of {len(times)} runs.")
    return {"bs": benchmark.bs, "isl": benchmark.isl, "osl": benchmark.osl, "seconds": times, "tokens_per_s": rate}


def main(words: list[str]) -> None:
    if not words or {"-h", "--help"} & set(words):
        print(__doc__, *(f"  {flag:<28}{description}" for flag, description in flags().items()), sep="\n")
        return
    config = configure(words)
    params = SamplingParams(**config.prompt.sp_kwargs)
    if config.dry_run:
        print(config.model_dump_json(indent=2))
        return
    with LLM(**config.args) as llm:
        print(llm.report)
        answers = llm.generate(config.prompt.queries, params, use_tqdm=False)
        pairs = [(query, answer.outputs[0].text) for query, answer in zip(config.prompt.queries, answers, strict=True)]
        for number, (query, text) in enumerate(pairs):
            print(f"[{number}] {query!r} -> {text!r}")
        results: dict[str, Any] = {"prompts_and_outputs": pairs}
        if config.benchmark.enabled:
            results["benchmark_results"] = measure(llm, config.benchmark)
    if config.benchmark.store_results:
        config.benchmark.results_path.parent.mkdir(parents=True, exist_ok=True)
        config.benchmark.results_path.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (AutoDeployError, OSError) as error:
        sys.exit(f"Error: {error}")
