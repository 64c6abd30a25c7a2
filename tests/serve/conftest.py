import pytest

from autodeploy import LLM


@pytest.fixture
def prompts(llm, monkeypatch):
    """The texts that the model was given."""
    seen = []
    generate_async = LLM.generate_async

    def watched(*arguments, **options):
        result = generate_async(*arguments, **options)
        seen.append(llm.tokenizer.decode(result.prompt_token_ids))
        return result

    monkeypatch.setattr(LLM, "generate_async", watched)
    return seen
