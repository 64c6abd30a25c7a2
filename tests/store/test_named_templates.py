"""An artifact keeps each of a checkpoint's named chat templates."""

import pytest

from autodeploy import LLM
from tests.support import tiny_vision


@pytest.mark.heavy
def test_a_vision_language_model_keeps_its_template_for_tools(tmp_path):
    folder = tiny_vision.save(tmp_path / "model", "llava")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}{{ messages }}")
    templates = {"default": (folder / "chat_template.jinja").read_text(), "tool_use": "{{ tools }}{{ messages }}"}
    with LLM(folder) as llm:
        llm.save(tmp_path / "artifact")
    with LLM(tmp_path / "artifact") as llm:
        assert llm.input_processor.processor.chat_template == templates
        assert llm.tokenizer.chat_template == templates
