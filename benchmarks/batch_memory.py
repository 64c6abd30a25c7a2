"""Measures the peak memory of batch jobs on files of several lengths.

    python benchmarks/batch_memory.py MODEL --rows 2000 40000

Each row has a short prompt, one new token, and 2,000 random characters that pass through.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing import Process
from pathlib import Path

FORMS = ("jsonl", "csv", "parquet", "openai")


def make_rows(count: int) -> Iterator[dict[str, str]]:
    generator = random.Random(0)
    for number in range(count):
        yield {"prompt": f"Row {number}", "note": generator.randbytes(1000).hex()}


def write_input(path: Path, form: str, count: int) -> None:
    if form == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(make_rows(count))), path)  # One row group.
        return
    with open(path, "w", newline="") as file:
        if form == "csv":
            writer = csv.DictWriter(file, ["prompt", "note"])
            writer.writeheader()
            writer.writerows(make_rows(count))
            return
        for row in make_rows(count):
            body = {"prompt": row["prompt"], "max_tokens": 1}
            request = {"custom_id": row["note"], "url": "/v1/completions", "body": body}
            print(json.dumps(request if form == "openai" else row), file=file)


def peak_mib(model: str, form: str, count: int) -> float:
    """Runs one job, whose output has the form of its input, and returns its peak resident memory."""
    suffix = "jsonl" if form == "openai" else form
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, f"in.{suffix}")
        writer = Process(target=write_input, args=(source, form, count))  # A child would inherit this process's peak.
        writer.start()
        writer.join()
        command = ["run-batch", model] if form == "openai" else ["generate", model, "--max-tokens", "1"]
        files = ["-i", str(source), "-o", f"{folder}/out.{suffix}"]
        job = subprocess.Popen([sys.executable, "-m", "autodeploy", *command, *files])
        _, status, usage = os.wait4(job.pid, 0)
        if status:
            raise SystemExit(f"The job on {count} rows of {form} has failed.")
        return usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, nargs="+", default=[2000, 40_000])
    parser.add_argument("--forms", choices=FORMS, nargs="+", default=FORMS)
    args = parser.parse_args()
    peak_mib(args.model, args.forms[0], 1)  # Fills the compile cache.
    for form in args.forms:
        for count in args.rows:
            print(f"{form:8} {count:9,} rows {peak_mib(args.model, form, count):7.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
