"""The manual's links lead somewhere, and its page for AutoDeploy's users agrees with the code."""

import ast
import dataclasses
import fnmatch
import inspect
import operator
import re

import pytest

from autodeploy import LLM, KvCacheConfig, LlmArgs, OptionError, SamplingParams
from autodeploy.config import trtllm_options, trtllm_transforms
from tests.support.paths import ROOT

PAGES = sorted(ROOT.glob("docs/**/*.md"))
PAGE = (ROOT / "docs/migrating/from-autodeploy.md").read_text()
UNSUPPORTED = 7  # No option that is unsupported takes it as asking for nothing.


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


def test_links_lead_to_files_and_headings_and_the_readme_lists_every_page():
    broken = []
    for page in (ROOT / "README.md", *PAGES):
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
    assert PAGES
    assert not [page.name for page in PAGES if f"({page.relative_to(ROOT)})" not in prose(ROOT / "README.md")]


def test_the_source_files_that_the_manual_names_exist():
    folders = ("autodeploy", "benchmarks", "distributed", "examples", "factories", "shim", "tests")
    files = [f"/{path.relative_to(ROOT)}" for folder in folders for path in (ROOT / folder).rglob("*.*")]
    named = {name for page in PAGES for name in quoted(prose(page)) if re.fullmatch(r"[\w/]+\.(py|c|h)", name)}
    assert "engine/core.py" in named
    assert not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]


def test_the_pages_that_the_source_names_exist():
    folders = ("autodeploy", "benchmarks", "distributed", "examples", "factories", "shim")
    sources = "".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))
    named = set(re.findall(r"\bdocs/[\w/-]+\.md", sources))
    assert named
    assert not [name for name in named if not (ROOT / name).exists()]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def table(heading):
    """For each name in that section's table, its status and the later cells."""
    section, rows = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0], {}
    for line in re.findall(r"^\| (`.*)\|$", section, re.MULTILINE):
        names, status, *rest = (cell.strip() for cell in line.split("|"))
        assert status in ("works", "differs", "unsupported")
        assert not rows.keys() & quoted(names)
        rows |= dict.fromkeys(quoted(names), (status, *rest))
    return rows


def listed(heading):
    """The options in the subsection, which has no table."""
    section = PAGE.split(f"\n### {heading}\n")[1].split("\n#")[0]
    return [name for paragraph in section.split("\n\n") if paragraph.strip()[:1] == "`" for name in quoted(paragraph)]


def with_option(name, value):
    owner, _, field = name.rpartition(".")
    return LlmArgs(model="m", **{owner: {field: value}} if owner else {name: value})


def test_every_option_is_on_the_page():
    cache = [*KvCacheConfig.model_fields, *trtllm_options._CACHE_HINTS, *trtllm_options._CACHE_ABSENT]
    known = {*LlmArgs.model_fields, *trtllm_options._HINTS, *trtllm_options._ABSENT, "allow_request_chat_template"}
    known |= {*trtllm_options._CACHE_SPELLINGS, *(f"kv_cache_config.{name}" for name in cache)}
    others = [*listed("Ignored options"), *listed("Other unsupported options"), *listed("Our own options")]
    assert sorted([*table("Options"), *others, "kv_cache_config"]) == sorted(known)


def assert_unsupported(name):
    with pytest.raises(OptionError, match=f"{name}.* (not supported|is no option)"):
        with_option(name, UNSUPPORTED)


def test_the_listed_options_are_ignored_or_unsupported():
    for name in listed("Ignored options"):
        assert with_option(name, UNSUPPORTED).model_dump() == LlmArgs(model="m").model_dump(), name
    for name in listed("Other unsupported options"):
        assert_unsupported(name)


def test_each_option_has_its_status_and_one_that_works_has_their_default():
    plain = LlmArgs(model="m")
    for name, (status, default, _) in table("Options").items():
        if status == "unsupported":
            assert_unsupported(name)
        elif name not in (*trtllm_options._CACHE_SPELLINGS, "load_format"):  # These become other options.
            value_in = operator.attrgetter(name)
            ours = value_in(plain)
            for theirs in map(ast.literal_eval, quoted(default)):
                assert value_in(with_option(name, theirs)) == theirs, name
                assert status == "differs" or ours == theirs, name


def test_each_transform_has_its_status():
    rows, named = table("Transforms"), set()
    for pattern, (status, note) in rows.items():
        names = fnmatch.filter(trtllm_transforms._KNOWN, pattern)
        assert names, pattern
        named.update(names)
        for name in names:
            if status == "unsupported":
                with pytest.raises(OptionError, match=f"{name} is not supported"):
                    with_option("transforms", {name: {}})
            elif "cannot be turned off" in note:
                with pytest.raises(OptionError, match="cannot be turned off"):
                    with_option("transforms", {name: {"enabled": False}})
            else:
                turned_off = with_option("transforms", {name: {"enabled": False}}).transforms
                assert turned_off.keys() <= set(quoted(note)), name
    assert set(trtllm_transforms._KNOWN) - named <= {*trtllm_transforms._HINTS, *trtllm_transforms.OPTIONAL_PASSES}


def test_each_sampling_field_has_its_status():
    rows = table("SamplingParams")
    assert rows.keys() == {field.name for field in dataclasses.fields(SamplingParams)}
    for name, (status, _) in rows.items():
        try:
            SamplingParams(**{name: UNSUPPORTED})
            error = ""
        except OptionError as caught:
            error = str(caught)
        assert (f"{name} is not supported" in error) == (status == "unsupported"), name


def test_each_argument_of_a_call_has_its_status():
    rows = table("Calls")
    arguments = {name for method in (LLM.generate, LLM.generate_async) for name in inspect.signature(method).parameters}
    assert rows.keys() == arguments - {"self", "_postproc_params", "return_errors", "on_update"}
    for name in (name for name, (status, _) in rows.items() if status == "unsupported"):
        with pytest.raises(OptionError, match=f"{name} is not supported"):
            LLM.generate_async(None, "a", **{name: UNSUPPORTED})  # It is refused before a model is needed.
