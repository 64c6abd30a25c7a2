"""Searches documents, reranks the candidates and answers from the best one, all on one server.

Start the server first: autodeploy serve --models examples/retrieval.yaml
"""

import sys

import numpy
from openai import OpenAI

DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Many people ask how many people live in Berlin.",
    "The German capital Berlin had 3.7 million registered inhabitants in 2022.",
    "Hamburg has the largest port in Germany.",
    "Sourdough bread needs a long rise.",
]
QUESTION = "How many people live in Berlin?"

url = sys.argv[1] if len(sys.argv) > 1 else "http://localhost:8000"
client = OpenAI(base_url=f"{url}/v1", api_key="none")


def embed(texts: list[str]) -> numpy.ndarray:
    return numpy.array([item.embedding for item in client.embeddings.create(model="embed", input=texts).data])


similarities = embed(DOCUMENTS) @ embed([QUESTION])[0]
candidates = [DOCUMENTS[index] for index in numpy.argsort(-similarities)[:3]]
print(f"Nearest: {candidates[0]}")

request = {"model": "rerank", "query": QUESTION, "documents": candidates, "top_n": 1}
(best,) = client.post("/rerank", body=request, cast_to=object)["results"]
passage = candidates[best["index"]]
print(f"Most relevant: {passage}")

messages = [{"role": "user", "content": f"{passage}\n\n{QUESTION}"}]
reply = client.chat.completions.create(model="chat", messages=messages, max_tokens=32, temperature=0)
print(f"Answer: {reply.choices[0].message.content}")
