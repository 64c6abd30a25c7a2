"""Answers the rows of a dataset on a Ray cluster that is running: python examples/ray/batch.py [MODEL]"""

import sys

import ray

from autodeploy import ray_data

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
questions = ["What is the capital of France?", "Name three primes.", "Why is the sea salty?"]

ray.init(address="auto")
dataset = ray.data.from_items([{"messages": [{"role": "user", "content": question}]} for question in questions])
answered = ray_data.generate(dataset, model, {"max_tokens": 32}, num_replicas=1, num_threads=1)
for row in answered.iter_rows():
    print("Answer:", repr(row["error"] or row["generated_text"]))
