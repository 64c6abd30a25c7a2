"""A script of a TensorRT-LLM user, with `install()` added. tests/shim/test_trtllm.py runs it."""

import asyncio
import dataclasses
import json
import sys

import pytest
import tensorrt_llm
from tensorrt_llm.llmapi import CudaGraphConfig, GuidedDecodingParams, KvCacheConfig, LoRARequest, SamplingParams

import autodeploy
import autodeploy.shim.trtllm
from tests.support import tiny

model = sys.argv[1]
assert "__new__" not in vars(tensorrt_llm.LLM)
autodeploy.shim.trtllm.install()
autodeploy.shim.trtllm.install()
from tensorrt_llm._torch.auto_deploy import LLM  # noqa: E402

assert type(tensorrt_llm.LLM.__new__(tensorrt_llm.LLM, model, backend="pytorch")) is tensorrt_llm.LLM
with pytest.raises(autodeploy.OptionError, match=r"kv_cache_config\.sink_token_length is not supported"):
    LLM(model, kv_cache_config=KvCacheConfig(sink_token_length=4))

configs = {"kv_cache_config": KvCacheConfig(max_tokens=640), "cuda_graph_config": CudaGraphConfig(batch_sizes=[1, 2])}
with tensorrt_llm.LLM(
    model, model, backend="_autodeploy", transforms={"fuse_gemms": {"enabled": False}}, **configs
) as llm:
    assert type(llm) is LLM
    assert (llm.report.kv_cache_tokens, llm.args.transforms) == (640, {"fuse_qkv": {"enabled": False}})
    params = SamplingParams(max_tokens=5, logprobs=2, ignore_eos=True)
    first, second = llm.generate(["one", "two"], params, False)
    tiny.assert_follows(tiny.reference(model), first, 1e-3)
    assert "".join(step.outputs[0].text_diff for step in llm.generate_async("two", params, streaming=True)) == (
        second.outputs[0].text
    )

    async def answer():
        return await llm.generate_async("two", params, priority=0.5, conversation_params=None)

    assert asyncio.run(answer()).outputs[0].token_ids == second.outputs[0].token_ids
    schema = {"enum": ["yes", "no"]}
    guided = llm.generate("one", SamplingParams(guided_decoding=GuidedDecodingParams(json=schema)))
    assert json.loads(guided.outputs[0].text) in schema["enum"]

    with pytest.raises(autodeploy.RequestError, match="enable_lora=True"):
        llm.generate_async("one", params, LoRARequest("mine", 1, model))

    @dataclasses.dataclass(slots=True, kw_only=True)
    class Later(SamplingParams):
        new_knob: int = 0

    llm.generate("one", Later(max_tokens=1))
    with pytest.raises(autodeploy.OptionError, match="new_knob is not supported"):
        llm.generate("one", Later(new_knob=1))
    assert llm._check_health()
assert not llm._check_health()
print("The script has passed.")
