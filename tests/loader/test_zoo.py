"""One model type for each mechanism. `make zoo` runs them all."""

import pytest
from transformers import CONFIG_MAPPING

from tests.scripts import zoo
from tests.support import zoo_models

EXPECTED = {
    "mixtral": "graph",  # Experts.
    "mamba2": "graph",  # A recurrent state and no attention.
    "mamba": "graph",  # A decay for each value of the state.
    "qwen3_next": "graph",  # The gated delta rule, beside attention and experts.
    "lfm2": "graph",  # A short convolution.
    "deepseek_v2": "graph",  # Latent attention, and RoPE in complex numbers.
    "gpt_oss": "graph",  # Sinks, windows, and experts with a gate of their own.
    "gemma4_text": "graph",  # Shared keys and values.
    "mpt": "graph",  # ALiBi, and no attention interface.
    "gpt_neo": "graph",  # A window that only a table shows.
    "zaya": "graph",  # Convolutions and a delay that are written out with padding.
    "blt": "transformers, no cache",  # A branch on data, and a cache that crashes.
    "cpmant": "transformers, no cache",  # Later tokens change the logits of earlier ones.
}
OWN_CODE = {
    "mamba": "transformers",  # Its cache goes on only a token at a time.
    "recurrent_gemma": "transformers",  # State on the module, and a cache that it does not return.
    "hy_v4": "transformers",  # Sparse attention whose top-k meets ties.
}
MARKS = {(name, "auto"): zoo_models.needs_state_functions for name in ("mamba2", "mamba", "qwen3_next", "lfm2")}
MARKS["zaya", "auto"] = pytest.mark.heavy


@pytest.mark.parametrize(
    ("model_type", "mode", "how"),
    [
        pytest.param(name, mode, how, marks=MARKS.get((name, mode), ()))
        for mode, table in (("auto", EXPECTED), ("transformers", OWN_CODE))
        for name, how in table.items()
    ],
)
def test_a_type_matches_the_reference(model_type, mode, how, tmp_path):
    if model_type not in CONFIG_MAPPING:
        pytest.skip("this transformers lacks the type")
    result = zoo.check(model_type, tmp_path, zoo_models.build(model_type, tmp_path), mode=mode)
    assert (result.fault, result.how) == (None, how), result


def test_the_zoo_sees_wrong_answers_and_matmuls_left_to_pytorch(tmp_path):
    cases = zoo_models.build("gpt2", tmp_path)
    cases[1]["logprobs"] += 2e-3
    result = zoo.check("gpt2", tmp_path, cases, attn_backend="torch")
    assert (result.fault, result.on_kernels) == ("logprobs are off by 0.002 after the prompt of 13", False)
    cases[0]["tokens"][-1] += 1
    assert "after the prompt of 5, not" in zoo.check("gpt2", tmp_path, cases, mode="transformers").fault
    enough = [zoo.Result(str(n), "graph", error=0.0, on_kernels=True) for n in range(zoo.NEEDED_ON_KERNELS)]
    assert not zoo.faults_of(enough, is_whole=True)
    assert len(zoo.faults_of([*enough[1:], result], is_whole=True)) == 2
    page = tmp_path / "models.md"
    page.write_text(f"above\n{zoo.BEGIN}\nstale\n{zoo.END}\nbelow\n")
    zoo.write_table(page, [result])
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1], "stale" in lines) == ("above", "below", False)
    assert lines[-4].startswith("| `gpt2` | graph, matmuls in PyTorch | wrong |")
    others = [enough[0], zoo.Result("blt", "transformers", error=1e-6, reason="a | b"), zoo.Result("c", "not built")]
    zoo.write_table(page, [result, *others])
    whole = page.read_text()
    zoo.write_table(page, zoo.read_table(page))
    assert page.read_text() == whole
