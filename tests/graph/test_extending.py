import re
import runpy

from autodeploy import ops
from autodeploy.graph import passes
from tests.support.paths import EXAMPLES, ROOT


def test_the_custom_factory_example_says_what_it_has_learnt(capsys):
    names = runpy.run_path(str(EXAMPLES / "custom_factory.py"))
    assert capsys.readouterr().out.endswith("".join(names["SENTENCES"]))
    assert (names["llm"].report.mode, names["llm"].report.pytorch_ops) == ("graph", {})


def test_the_manuals_factory_pass_and_op_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(passes, "PASSES", list(passes.PASSES))
    monkeypatch.setattr(ops, "OPS", dict(ops.OPS))
    snippets, names = (
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/internals/extending.md").read_text(), re.DOTALL),
        {},
    )
    assert len(snippets) == 3
    for snippet in snippets:
        exec(snippet, names)
        assert (names["llm"].report.mode, names["llm"].report.verified) == ("graph", True)
