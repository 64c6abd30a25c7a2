"""Binds the exporter to a Triton server, and queries it.

It needs the extra pytriton: see docs/serving/triton-server.md.
"""

import argparse

import numpy
from pytriton.client import ModelClient
from pytriton.model_config import ModelConfig
from pytriton.triton import Triton, TritonConfig

from autodeploy.shim.triton import TritonExporter

HOST = "127.0.0.1"
PROMPTS = ["The capital of France is", "Once upon a time"]


def query(url: str, adapter: str) -> list[str]:
    """Sends the prompts to the server, and returns their completions. Each tensor has a row for each prompt."""
    with ModelClient(url, "model") as client:
        response = client.infer_batch(
            prompts=numpy.array([[prompt.encode()] for prompt in PROMPTS]),
            max_output_len=numpy.full((len(PROMPTS), 1), 8),
            lora_model_name=numpy.full((len(PROMPTS), 1), adapter.encode()),
        )
    return [text.decode() for text in response["outputs"][:, 0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapter", help="a PEFT folder or a Hub name")
    parser.add_argument("--ports", nargs=2, type=int, default=[8000, 8001], metavar=("HTTP", "GRPC"))
    args = parser.parse_args()

    exporter = TritonExporter()
    exporter.export(args.model, enable_lora=bool(args.adapter))
    if args.adapter:
        exporter.add_lora_models("tuned", args.adapter)

    http, grpc = args.ports
    config = TritonConfig(http_address=HOST, http_port=http, grpc_address=HOST, grpc_port=grpc, allow_metrics=False)
    with Triton(config=config) as triton:
        triton.bind(
            model_name="model",
            infer_func=exporter.triton_infer_fn,
            inputs=exporter.get_triton_input,
            outputs=exporter.get_triton_output,
            config=ModelConfig(max_batch_size=128),
        )
        for url in (f"http://{HOST}:{http}", f"grpc://{HOST}:{grpc}"):
            for adapter in ("", *exporter.lora_models):
                print(f"{url} {adapter or 'base'}: {query(url, adapter)}")


if __name__ == "__main__":
    main()
