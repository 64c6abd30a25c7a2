"""What `autodeploy serve --chat_template` reads, and what stops the start."""

import json

import pytest

from autodeploy import OptionError
from autodeploy.cli.chat_template_flag import read_chat_template
from autodeploy.cli.main import main

TEMPLATE = '{% for m in messages %}{% generation %}"{{ m | tojson }}"\n{% endgeneration %}{% break %}{% endfor %}'


@pytest.mark.parametrize("name", ["t.json", "T.JSON", "t.Json", "t.json.bak", "template", "t.jinja"])
def test_a_json_wrapper_is_removed_whatever_the_files_name(tmp_path, name):
    (tmp_path / name).write_text(json.dumps({"chat_template": TEMPLATE, "model_max_length": 5}))
    assert read_chat_template(str(tmp_path / name)) == TEMPLATE


def test_a_template_may_itself_be_json(tmp_path):
    template = '{"question": "{{ messages[0].content }}"}'
    assert read_chat_template(template) == template
    (tmp_path / "T.JSON").write_text(template)
    with pytest.raises(OptionError, match='with a "chat_template" in it'):
        read_chat_template(str(tmp_path / "T.JSON"))


@pytest.mark.parametrize("template", ["a\n{% for m in messages %}", "\n{{ messages", "\n{{ a | absent }}", "\n{% x %}"])
def test_a_syntax_error_stops_the_start_before_the_model_is_looked_for(tmp_path, capsys, template):
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": template}))
    for source in (template, str(tmp_path / "t.json")):
        assert main(["serve", str(tmp_path / "absent"), "--port", "0", "--chat_template", source]) != 0
        assert "syntax error in line 2" in capsys.readouterr().err
