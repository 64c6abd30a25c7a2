"""Answers a question from the nearest document, with two models on one server.

Start the server first: autodeploy serve --models examples/several_models.yaml
"""

import sys

import numpy
from openai import OpenAI

DOCUMENTS = ["The shop opens at nine.", "Returns are free for 30 days.", "We ship to Canada."]
QUESTION = "When does the shop open?"

url = sys.argv[1] if len(sys.argv) > 1 else "http://localhost:8000"
client = OpenAI(base_url=f"{url}/v1", api_key="none")

embeddings = client.embeddings.create(model="embed", input=[QUESTION, *DOCUMENTS])
question, *documents = [item.embedding for item in embeddings.data]
nearest = DOCUMENTS[numpy.argmax(numpy.array(documents) @ question)]

messages = [{"role": "user", "content": f"{nearest}\n\n{QUESTION}"}]
reply = client.chat.completions.create(model="chat", messages=messages, max_tokens=32, temperature=0)
print(reply.choices[0].message.content)

for model in client.models.list():
    print(f"{model.id}: {model.status}")
