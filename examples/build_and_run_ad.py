"""Loads a model, prompts it and times it, with the dotted options of TensorRT-LLM's script of this name.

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
    """Wraps a single value in a list."""
    return value if isinstance(value, list) else [value]


class Prompt(BaseModel, extra="forbid"):
    """The `--prompt.*` options."""

    batch_size: PositiveInt = Field(2, description="how many prompts run; the queries are repeated or truncated to fit")
    queries: Annotated[list[Any], BeforeValidator(as_list)] = Field(
        QUERIES, min_length=1, description='texts, or chats as {"messages": [...]}'
    )
    sp_kwargs: dict[str, Any] = Field(SAMPLING, description="any field of SamplingParams: --prompt.sp-kwargs.seed 1")


class Benchmark(BaseModel, extra="forbid"):
    """The `--benchmark.*` options."""

    enabled: bool = Field(False, description="time batches of random prompts")
    num: PositiveInt = Field(10, description="timed runs, after one to warm up")
    bs: PositiveInt = Field(1, description="prompts in a run")
    isl: PositiveInt = Field(2048, description="tokens in a prompt")
    osl: PositiveInt = Field(128, description="tokens in a completion")
    store_results: bool = Field(False, description="write the completions and the times as JSON")
    results_path: Path = Field(Path("benchmark_results.json"), description="where to write them")


class Experiment(BaseModel, extra="forbid"):
    """All of the script's options."""

    model: str | None = Field(None, description="a Hub name or a folder; short for --args.model")
    args: dict[str, Any] = Field({}, description="any option of LLM: --args.model-kwargs.num-hidden-layers 2")
    prompt: Prompt = Field(default_factory=Prompt.model_construct)
    benchmark: Benchmark = Field(default_factory=Benchmark.model_construct)
    yaml_extra: list[str] = Field([], description="files with these options; later ones win, and flags beat them all")
    dry_run: bool = Field(False, description="check and print the options, and load nothing")


def flags(section: type[BaseModel] = Experiment, prefix: str = "--") -> dict[str, str | None]:
    """Returns the description of each flag."""
    found: dict[str, str | None] = {}
    for name, field in section.model_fields.items():
        flag = prefix + name.replace("_", "-")
        default = field.get_default(call_default_factory=True)
        if isinstance(default, BaseModel):
            found |= flags(type(default), f"{flag}.")
        else:
            found[flag] = field.description
    return found


def read_value(text: str) -> Any:
    """Parses a flag's value as JSON, or else keeps it as text."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def read_flags(argv: list[str]) -> dict[str, Any]:
    """Parses flags into nested options: `--a.b-c 1` gives {"a": {"b_c": 1}}.

    The keys are open-ended, so they cannot be declared to argparse beforehand.
    """
    given: list[tuple[str, list[Any]]] = []
    for arg in argv:
        if arg.startswith("--"):
            name, has_value, text = arg[2:].partition("=")
            values = [read_value(text)] if has_value else []
            given.append((name, values))
        elif given:
            _, values = given[-1]
            values.append(read_value(arg))
        else:
            raise OptionError(f"{arg!r} follows no option. Name the model with --model.")
    options: dict[str, Any] = {}
    for name, values in given:
        value: Any = values
        if not values:
            value = True
        elif len(values) == 1:
            value = values[0]
        for key in reversed(name.replace("-", "_").split(".")):
            value = {key: value}
        options = merged(options, value)
    return options


def read_options(argv: list[str]) -> Experiment:
    """Merges the YAML files and the flags, and validates the result."""
    given = read_flags(argv)
    paths = [str(path) for path in as_list(given.pop("yaml_extra", []))]
    layers = [read_yaml(path) for path in paths]
    layers.append(given)
    options: dict[str, Any] = {"prompt": {"sp_kwargs": SAMPLING}}
    for layer in layers:
        if "yaml_extra" in layer:
            raise OptionError("One file cannot include another. List both after --yaml-extra.")
        if isinstance(layer.get("args"), dict):
            layer["args"] = normalize_aliases(layer["args"])
        options = merged(options, layer)
        if "model" in layer:
            options = merged(options, {"args": {"model": layer["model"]}})
    try:
        return Experiment(**options, yaml_extra=paths)
    except ValidationError as error:
        raise OptionError(" ".join(map(explain, error.errors()))) from None


def configure(argv: list[str]) -> Experiment:
    """Reads the options, and fits the prompts and the engine's limits to them."""
    config = read_options(argv)
    known = [field.name for field in fields(SamplingParams)]
    for name in config.prompt.sp_kwargs:
        if name not in known:
            raise OptionError(f"Unknown sampling parameter {name!r}.{suggestion(name, known)}")
    args = LlmArgs(**config.args)
    benchmark = config.benchmark
    config.model = args.model
    config.prompt.queries = list(islice(cycle(config.prompt.queries), config.prompt.batch_size))
    if benchmark.enabled:
        needs = {"max_batch_size": benchmark.bs, "max_seq_len": benchmark.isl + benchmark.osl}
        for name, size in needs.items():
            limit = getattr(args, name)
            if limit is not None and limit < size:
                config.args[name] = size
    return config


def explain(error: Any) -> str:
    """Turns one of pydantic's validation errors into a sentence that names the flag."""
    flag = "--" + ".".join(map(str, error["loc"])).replace("_", "-")
    if error["type"] == "extra_forbidden":
        return f"Unknown option {flag}.{suggestion(flag, flags())}"
    return f"Option {flag}={error['input']!r}: {error['msg']}."


def measure(llm: LLM, benchmark: Benchmark) -> dict[str, Any]:
    """Times batches of random prompts, prints the mean and returns the measurements."""
    if benchmark.isl + benchmark.osl > llm.report.max_seq_len:
        raise OptionError(f"--benchmark.isl and --benchmark.osl exceed max_seq_len={llm.report.max_seq_len} together.")
    seconds(llm, benchmark.bs, benchmark.isl, benchmark.osl)  # The warm-up.
    times = [seconds(llm, benchmark.bs, benchmark.isl, benchmark.osl) for _ in range(benchmark.num)]
    mean = statistics.mean(times)
    rate = benchmark.bs * benchmark.osl / mean
    print(f"Benchmark: {mean * 1000:.1f} ms a batch and {rate:.1f} tokens/s out, as the mean of {len(times)} runs.")
    return {"bs": benchmark.bs, "isl": benchmark.isl, "osl": benchmark.osl, "seconds": times, "tokens_per_s": rate}


def main(argv: list[str]) -> None:
    if not argv or {"-h", "--help"} & set(argv):
        print(__doc__)
        for flag, description in flags().items():
            print(f"  {flag:<28}{description}")
        return
    config = configure(argv)
    params = SamplingParams(**config.prompt.sp_kwargs)
    if config.dry_run:
        print(config.model_dump_json(indent=2))
        return
    with LLM(**config.args) as llm:
        print(llm.report)
        outputs = llm.generate(config.prompt.queries, params, use_tqdm=False)
        texts = [output.outputs[0].text for output in outputs]
        pairs = list(zip(config.prompt.queries, texts, strict=True))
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
