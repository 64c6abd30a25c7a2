"""YAML files that were written for TensorRT-LLM."""

import logging
import os
from pathlib import Path

import pytest
import yaml

from autodeploy import LLM, LlmArgs, OptionError
from autodeploy.config import trtllm_transforms
from autodeploy.graph import passes
from tests.scripts.trtllm_source import VARIABLE
from tests.support import tiny

HYBRID = """
runtime: trtllm
attn_backend: flashinfer
compile_backend: torch-cudagraph
model_factory: AutoModelForCausalLM
max_batch_size: 6
max_seq_len: 200
enable_chunked_prefill: true
cuda_graph_batch_sizes: [1, 3, 6]
guided_decoding_backend: xgrammar
print_iter_log: false
cp_config: {}
kv_cache_config: {free_gpu_memory_fraction: 0.7, mamba_ssm_cache_dtype: auto, host_cache_size: 1000}
transforms:
  detect_sharding:
    allreduce_strategy: SYMM_MEM
    manual_config: {tp_plan: {q_proj: colwise}}
  multi_stream_moe: {stage: compile, enabled: true}
  gather_logits_before_lm_head: {enabled: true}
  fuse_mamba_a_log:
  insert_cached_ssm_attention: {backend: flashinfer_ssm}
  compile_model: {piecewise_enabled: true}
  visualize_namespace: {enabled: false}
  fuse_gemms: {stage: post_load_fusion, enabled: false}
  fuse_add_rms_norm: {enabled: true}
"""


def read(text):
    return LlmArgs(model="m", **yaml.safe_load(text))


def test_a_model_runs_on_such_a_file(checkpoint, reference, tmp_path, caplog):
    caplog.set_level(logging.INFO, "autodeploy")
    (tmp_path / "a.yaml").write_text(HYBRID)
    with LLM(checkpoint, yaml_extra=tmp_path / "a.yaml") as llm:
        tiny.assert_follows(reference, tiny.generate(llm, tiny.prompts(9)[0], max_tokens=3, logprobs=0), 1e-3)
        assert llm.report.matches["fuse_add_norm"]
        assert "fuse_qkv" not in llm.report.matches
    (line,) = [message for message in caplog.messages if message.startswith("Ignored, as hints")]
    assert set(line.partition(": ")[2].replace("transforms.", "").split(", ")) == {
        *("detect_sharding", "multi_stream_moe", "gather_logits_before_lm_head", "fuse_mamba_a_log"),
        *("insert_cached_ssm_attention", "compile_model.piecewise_enabled", "fuse_gemms.stage"),
        *("kv_cache_config.host_cache_size", "print_iter_log"),
    }


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("transforms: {insert_cached_attention: {backend: torch}}", "attn_backend: torch"),
        ("{transforms: {insert_cached_attention: {backend: torch}}, attn_backend: triton}", "attn_backend: triton"),
        ("attn_backend: triton_paged", "attn_backend: triton"),
        ("attn_backend: TRTLLM", "attn_backend: trtllm"),
        (
            "transforms: {compile_model: {backend: torch-opt, cuda_graph_batch_sizes: [2]}}",
            "{compile_backend: torch-opt, cuda_graph_batch_sizes: [2]}",
        ),
        ("transforms: {compile_model: {enabled: false}}", "compile_backend: torch-simple"),
        ("transforms: {resize_kv_cache: {free_mem_ratio: 0.3}}", "kv_cache_config: {free_gpu_memory_fraction: 0.3}"),
        ("transforms: {resize_kv_cache: {free_mem_ratio: 0.0}}", "{}"),
        ("transforms: {fuse_swiglu: {enabled: false}}", "transforms: {fuse_gate_up: {enabled: false}}"),
        ("transforms: {fuse_gemms: {enabled: false}, fuse_qkv: {}}", "transforms: {fuse_qkv: {enabled: true}}"),
        ("transforms: {fuse_qkv: {}, fuse_gemms: {enabled: false}}", "transforms: {fuse_qkv: {enabled: true}}"),
        ("{transforms: null, load_format: auto, sampler_type: TorchSampler, env_overrides: null}", "{}"),
        ("load_format: dummy", "skip_loading_weights: true"),
    ],
)
def test_what_their_settings_mean(theirs, ours):
    assert read(theirs).model_dump() == read(ours).model_dump()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("transforms: {fuse_gems: {}}", r"unknown name 'fuse_gems'. Did you mean 'fuse_gemms'\?$"),
        ("transforms: {1: {}}", "unknown name 1"),
        ("transforms: [fuse_gemms]", "transforms="),
        ("transforms: {fuse_gemms: false}", "must be a mapping"),
        ("transforms: {fuse_gemms: {enabled: 'no'}}", "must be a mapping"),
        ("transforms: {load_weights: {enabled: false}}", "load_weights cannot be turned off"),
        ("transforms: {export_to_onnx: {output_dir: .}}", "export_to_onnx is not supported"),
        ("transforms: {detect_hidden_states_for_capture: {capture_hidden_states: true}}", "states is not supported"),
        ("transforms: {compile_model: {backend: tvm}}", "compile_backend='tvm'"),
        ("kv_cache_config: {dtype: nvfp4}", "dtype='nvfp4'"),
        ("kv_cache_config: {max_attention_window: [128]}", "kv_cache_config.max_attention_window is not supported"),
        ("kv_cache_config: {mamba_ssm_cache_dtype: float16}", "mamba_ssm_cache_dtype is not supported"),
        ("cache_transceiver_config: {backend: UCX}", "cache_transceiver_config is not supported"),
        ("allow_request_chat_template: true", "as a flag"),
        ("guided_decoding_backend: outlines", "guided_decoding_backend='outlines'"),
    ],
)
def test_what_is_rejected(text, reason):
    with pytest.raises(OptionError, match=reason):
        read(text)


def test_each_optional_pass_can_be_named():
    assert list(trtllm_transforms.OPTIONAL_PASSES) == passes.OPTIONAL


@pytest.mark.skipif(not os.environ.get(VARIABLE), reason=f"It needs {VARIABLE}.")
def test_their_own_files():
    source = Path(os.environ[VARIABLE])
    folders = (source / "tensorrt_llm/_torch/auto_deploy/config", source / "examples/auto_deploy")
    refused = {}
    for path in (path for folder in folders for path in folder.rglob("*.yaml") if path.name != "models.yaml"):
        try:
            LlmArgs(model="m", yaml_extra=path)
        except OptionError as error:
            refused[path.stem] = str(error)
    assert "is not supported" in refused.pop("export_edgellm_onnx")
    assert not refused
