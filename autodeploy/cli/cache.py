"""autodeploy cache"""

import argparse
import os
import time

from autodeploy.core.report import size_text
from autodeploy.store.cache import CompileCache


def run(args: argparse.Namespace) -> int:
    cache = CompileCache(args.cache_dir or os.environ.get("AD_CACHE_DIR"))
    entries = cache.entries()
    if args.action == "clear":
        cache.clear()
    for entry in reversed(entries) if args.action == "list" else ():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        model = repr(entry.manifest.get("model")) if entry.manifest else "(damaged)"
        quantization = ascii(entry.manifest.get("quantization") or "floats").strip("'")
        print(f"{entry.path.name[:8]}  {used}  {size_text(entry.size):>11}  {quantization:<6}  {model}")
    verb = "Removed" if args.action == "clear" else "There are"
    print(f"{verb} {len(entries)} entries, {size_text(sum(x.size for x in entries))}, in {str(cache.path.parent)!r}.")
    return 0
