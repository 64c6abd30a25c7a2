"""Asks about an image: the file that is named on the command line, or else a drawing."""

import sys

from PIL import Image, ImageDraw

from autodeploy import LLM, SamplingParams

drawing = Image.new("RGB", (400, 400), "white")
ImageDraw.Draw(drawing).ellipse((80, 80, 320, 320), fill="red")
image = sys.argv[1] if len(sys.argv) > 1 else drawing

content = [{"type": "image", "image": image}, {"type": "text", "text": "What is in this picture?"}]
prompt = {
    "messages": [{"role": "user", "content": content}],
    "mm_processor_kwargs": {"do_image_splitting": False},  # One tile in place of up to 17: coarser, and much faster.
}
with LLM(model="HuggingFaceTB/SmolVLM-256M-Instruct") as llm:
    print(llm.generate(prompt, SamplingParams(max_tokens=32), use_tqdm=False).outputs[0].text)
