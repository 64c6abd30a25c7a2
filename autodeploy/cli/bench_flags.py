"""The flags of `autodeploy bench`. They are not in bench.py, so that `--help` imports no PyTorch."""

from autodeploy.cli.options import Flags, count

BENCH_FLAGS: Flags = {
    "concurrency": {
        "nargs": "+",
        "type": count,
        "default": [1, 2, 4, 8, 16, 32],
        "metavar": "N",
        "help": "requests to send at once, for each row (default: 1 2 4 8 16 32)",
    },
    "tokens": {
        "nargs": 2,
        "type": count,
        "default": [128, 128],
        "metavar": ("IN", "OUT"),
        "help": "the length of each prompt and answer (default: 128 128)",
    },
    "repeats": {"type": count, "default": 3, "metavar": "N", "help": "rounds for each row (default: 3)"},
    "json": {"action": "store_true", "help": "print JSON in place of the table"},
    "plot": {"metavar": "FILE", "help": "also draw the sweep, as .png, .svg or .pdf; needs the extra [plot]"},
}
