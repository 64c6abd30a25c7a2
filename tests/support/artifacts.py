"""The released artifacts, and ways to compare and to damage a stored folder."""

import json
import zlib

from safetensors.torch import load_file, save_file

from autodeploy import SamplingParams
from tests.support.paths import DATA

CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
RELEASED = DATA / "artifacts"


def answer(llm, **options):
    """Returns the prompt's token ids and the output, with logprobs, for a fixed chat."""
    result = llm.generate(CHAT, SamplingParams(max_tokens=6, logprobs=2, ignore_eos=True), use_tqdm=False, **options)
    return result.prompt_token_ids, result.outputs[0]


def flip(path):
    """Flips one bit near the end of a file."""
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


def edit(folder, name, change):
    """Calls `change` on a file's JSON or tensors, and updates its checksum, as a faulty writer would."""
    path = folder / name
    manifest = json.loads((folder / "autodeploy.json").read_text())
    if path.suffix == ".json":
        content = json.loads(path.read_text())
        change(content)
        path.write_text(json.dumps(content))
    else:
        tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
        change(tensors)
        save_file(tensors, path)
    if name in manifest["files"]:
        manifest["files"][name] = {"bytes": path.stat().st_size, "crc32": zlib.crc32(path.read_bytes())}
        (folder / "autodeploy.json").write_text(json.dumps(manifest))
