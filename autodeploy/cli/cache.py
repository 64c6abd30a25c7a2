"""`autodeploy cache`: lists or clears the compile cache."""

import argparse
import os
import time

from autodeploy.core.report import size_text
from autodeploy.store.cache import CompileCache


def run(args: argparse.Namespace) -> int:
    """Lists or removes the entries, and prints their number and size."""
    cache = CompileCache(args.cache_dir or os.environ.get("AD_CACHE_DIR"))
    entries = cache.entries()
    total_size = sum(entry.size for entry in entries)
    summary = f"{len(entries)} entries, {size_text(total_size)}, in {str(cache.path.parent)!r}."
    if args.action == "clear":
        cache.clear()
        print(f"Removed {summary}")
        return 0
    for entry in reversed(entries):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        model = repr(entry.manifest.get("model")) if entry.manifest else "(damaged)"
        quantization = ascii(entry.manifest.get("quantization") or "floats").strip("'")
        if "packed_for" in entry.manifest:
            model += f", packed for {entry.manifest['packed_for']!a}"
        if "snapshot_for" in entry.manifest:
            model += f", snapshot for {entry.manifest['snapshot_for']!a}"
        print(f"{entry.path.name[:8]}  {used}  {size_text(entry.size):>11}  {quantization:<6}  {model}")
    print(f"There are {summary}")
    return 0
