"""A few steps of GRPO, which teach a model to avoid the word "the". PyTorch trains, and autodeploy samples.

python examples/grpo.py [MODEL] [--steps N]
"""

import argparse

import torch
from transformers import AutoModelForCausalLM

from autodeploy import LLM, CompletionOutput, SamplingParams

QUESTIONS = ["Why is the sky blue?", "What is a prime number?", "How do bees make honey?", "What does a judge do?"]
MAX_TOKENS = 24
CLIP = 0.2


def reward(output: CompletionOutput) -> float:
    """Each "the" costs a point."""
    return float(-output.text.lower().split().count("the"))


def loss_of(policy: torch.nn.Module, prompt: list[int], group: list[CompletionOutput]) -> torch.Tensor:
    """The clipped objective for one prompt's answers. An answer's advantage is how it compares with the others."""
    rewards = torch.tensor([reward(output) for output in group])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)

    tokens = torch.zeros(len(group), MAX_TOKENS, dtype=torch.long)
    sampled_logprobs = torch.zeros(len(group), MAX_TOKENS)
    mask = torch.zeros(len(group), MAX_TOKENS)
    for row, output in enumerate(group):
        logprobs = [step[token].logprob for step, token in zip(output.logprobs, output.token_ids, strict=True)]
        tokens[row, : output.length] = torch.tensor(output.token_ids)
        sampled_logprobs[row, : output.length] = torch.tensor(logprobs)
        mask[row, : output.length] = 1

    inputs = torch.cat([torch.tensor(prompt).expand(len(group), -1), tokens[:, :-1]], dim=1)
    logits = policy(inputs.to(policy.device), logits_to_keep=MAX_TOKENS).logits
    logprobs = logits.log_softmax(-1).gather(-1, tokens.to(policy.device).unsqueeze(-1)).squeeze(-1).cpu()
    ratios = (logprobs - sampled_logprobs).exp()
    gains = torch.minimum(ratios * advantages[:, None], ratios.clamp(1 - CLIP, 1 + CLIP) * advantages[:, None])
    return -(gains * mask).sum() / mask.sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=6)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    args = parser.parse_args()

    with LLM(args.model, max_seq_len=256) as llm:
        llm.sleep()  # The trainer needs the memory.
        device = "cuda" if llm.report.backend == "cuda" else "cpu"
        policy = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
        optimizer = torch.optim.AdamW(policy.parameters(), lr=args.learning_rate)
        chats = [{"messages": [{"role": "user", "content": question}]} for question in QUESTIONS]

        for step in range(args.steps + 1):
            llm.wake_up()
            params = SamplingParams(n=args.group_size, max_tokens=MAX_TOKENS, temperature=1.0, seed=step, logprobs=0)
            rollouts = llm.generate(chats, params, use_tqdm=False)
            rewards = [reward(output) for rollout in rollouts for output in rollout.outputs]
            print(f"After {step} steps, the mean reward is {sum(rewards) / len(rewards):.2f}:", end=" ")
            print(repr(rollouts[0].outputs[0].text), flush=True)
            if step == args.steps:
                break

            llm.sleep()
            for rollout in rollouts:
                loss_of(policy, rollout.prompt_token_ids, rollout.outputs).backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if device == "cuda":
                torch.cuda.empty_cache()
            llm.update_weights(policy.named_parameters())


if __name__ == "__main__":
    main()
