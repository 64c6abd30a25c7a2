"""A program in the style of vLLM's offline examples, with its keywords and `chat`."""

from autodeploy import LLM, SamplingParams

llm = LLM(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    max_model_len=2048,
    max_num_seqs=16,
    gpu_memory_utilization=0.5,
    enable_prefix_caching=True,
    generation_config="auto",
    seed=0,
)
chats = [[{"role": "user", "content": f"What is the capital of {country}?"}] for country in ("France", "Japan")]
for output in llm.chat(chats, SamplingParams(temperature=0.2, max_tokens=32)):
    print(output.outputs[0].text)
