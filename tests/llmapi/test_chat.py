"""`LLM.chat`."""

import pytest

from autodeploy import OptionError, RequestError, SamplingParams

ONE = [{"role": "user", "content": "Hello"}]
TWO = [*ONE, {"role": "assistant", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
PARAMS = SamplingParams(max_tokens=3)


@pytest.mark.parametrize(
    "options",
    [{}, {"tools": TOOLS}, {"add_generation_prompt": False}, {"continue_final_message": True}, {"chat_template": "a"}],
)
def test_each_chat_is_rendered_as_transformers_does(llm, options):
    (alone,) = llm.chat(TWO, PARAMS, False, **options)
    together = llm.chat([TWO, TWO[1:]], PARAMS, False, **options)
    rendering = {"add_generation_prompt": "continue_final_message" not in options, "return_dict": False} | options
    expected = [llm.tokenizer.apply_chat_template(chat, **rendering) for chat in (TWO, TWO[1:])]
    assert [result.prompt_token_ids for result in together] == expected
    assert alone.outputs == together[0].outputs


def test_bad_arguments(llm):
    assert llm.chat([], use_tqdm=False) == []
    with pytest.raises(RequestError, match="must be a list of dicts"):
        llm.chat("Hello")
    with pytest.raises(OptionError, match="Did you mean 'tools'"):
        llm.chat(ONE, tool=TOOLS)
    good, bad = llm.chat([ONE, []], PARAMS, False, return_errors=True)
    assert good.finished
    assert isinstance(bad, RequestError)
