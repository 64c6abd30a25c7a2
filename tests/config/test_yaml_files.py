"""YAML files of options, as editors and shells save them."""

import pytest

from autodeploy import OptionError
from autodeploy.config.sources import read_yaml

BOM = "\ufeff"
LINES = [
    "model: café \U0001f30a",
    "",
    "kv_cache_config:",
    "  max_tokens: 64 ",
    "tokenizer_kwargs:",
    "  chat_template: |",
    "    one",
    "    two",
    "",
]
OPTIONS = {
    "model": "café \U0001f30a",
    "kv_cache_config": {"max_tokens": 64},
    "tokenizer_kwargs": {"chat_template": "one\ntwo\n"},
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "options.yaml").write_bytes(data)
        return read_yaml(tmp_path / "options.yaml")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("start", ["", BOM], ids=["no BOM", "BOM"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_each_encoding_and_line_ending_gives_the_same_values(read, encoding, start, newline):
    assert read((start + newline.join(LINES)).encode(encoding)) == OPTIONS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_the_replacement_character_is_valid_text(read, encoding):
    assert read("# caf\ufffd\nmodel: caf\ufffd\n".encode(encoding)) == {"model": "caf\ufffd"}


@pytest.mark.parametrize("data", [b"", BOM.encode(), BOM.encode("utf-16-le"), b"# Nothing yet.\r\n"])
def test_an_empty_file_sets_nothing(read, data):
    assert read(data) == {}


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        ("a: 1\r\nb: café\r\n".encode("cp1252"), "line 2: this is not utf-8 text. Save the file as UTF-8"),
        ("a: 1\rb: 2".encode("utf-16")[:-1], "line 2: this is not utf-16"),
        ("a: 1\nb: 2".encode("utf-32")[:-1], "line 2: this is not utf-32"),
        (b"# Padding.\r\n" * 1000 + b"b: \x1b[0m", r"line 1001: YAML does not allow the character U\+001B"),
        (b"revision: 2024-13-01", "month must be in"),
    ],
    ids=["Windows-1252", "truncated UTF-16", "truncated UTF-32", "a control character", "an impossible date"],
)
def test_an_unreadable_file_names_the_cause(read, data, reason):
    with pytest.raises(OptionError, match=rf"options\.yaml.*{reason}"):
        read(data)
