"""The manual's links lead somewhere, and its page for AutoDeploy's users agrees with the code."""

import ast
import dataclasses
import fnmatch
import inspect
import re

import pytest

from autodeploy import LLM, KvCacheConfig, LlmArgs, OptionError, SamplingParams
from autodeploy.config import trtllm_options, trtllm_transforms
from tests.support.paths import ROOT

PAGE = (ROOT / "docs/from-autodeploy.md").read_text()
UNSUPPORTED = 7  # No option that is refused takes it as asking for nothing.


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


def test_links_lead_to_files_and_headings_and_the_readme_lists_every_page():
    pages, broken = sorted(ROOT.glob("docs/*.md")), []
    for page in (ROOT / "README.md", *pages):
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
    assert not [page.name for page in pages if f"(docs/{page.name})" not in prose(ROOT / "README.md")]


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
        assert status in ("works", "differs", "refused")
        assert not rows.keys() & quoted(names)
        rows |= dict.fromkeys(quoted(names), (status, *rest))
    return rows


def with_option(name, value):
    owner, _, field = name.rpartition(".")
    return LlmArgs(model="m", **{owner: {field: value}} if owner else {name: value})


def test_every_option_is_on_the_page():
    cache = [*KvCacheConfig.model_fields, *trtllm_options._CACHE_HINTS, *trtllm_options._CACHE_ABSENT]
    known = {*LlmArgs.model_fields, *trtllm_options._HINTS, *trtllm_options._ABSENT, "allow_request_chat_template"}
    known |= {*trtllm_options._CACHE_SPELLINGS, *(f"kv_cache_config.{name}" for name in cache)}
    own = quoted(PAGE.split("Only here:")[1].split("\n\n")[0])
    assert sorted([*table("Options"), *own, "kv_cache_config"]) == sorted(known)


def test_each_option_has_its_status_and_one_that_works_has_their_default():
    plain = LlmArgs(model="m")
    for name, (status, default, note) in table("Options").items():
        field = name.removeprefix("kv_cache_config.")
        owner = plain if field == name else plain.kv_cache_config
        if status == "refused":
            with pytest.raises(OptionError, match=f"{name}.* (not supported|is no option)"):
                with_option(name, UNSUPPORTED)
        elif note == "Hints.":
            assert with_option(name, UNSUPPORTED).model_dump() == plain.model_dump(), name
        else:
            assert hasattr(owner, field) or name in (*trtllm_options._CACHE_SPELLINGS, "load_format"), name
            for theirs in map(ast.literal_eval, quoted(default)):
                assert getattr(with_option(name, theirs), name, theirs) == theirs, name
                assert status == "differs" or getattr(owner, field) == theirs, name


def test_each_transform_has_its_status():
    rows, named = table("Transforms"), set()
    for pattern, (status, note) in rows.items():
        names = fnmatch.filter(trtllm_transforms._KNOWN, pattern)
        assert names, pattern
        named.update(names)
        for name in names:
            if status == "refused":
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
        assert (f"{name} is not supported" in error) == (status == "refused"), name


def test_each_argument_of_a_call_has_its_status():
    rows = table("Calls")
    arguments = {name for method in (LLM.generate, LLM.generate_async) for name in inspect.signature(method).parameters}
    assert rows.keys() == arguments - {"self", "_postproc_params", "return_errors", "on_update"}
    for name in (name for name, (status, _) in rows.items() if status == "refused"):
        with pytest.raises(OptionError, match=f"{name} is not supported"):
            LLM.generate_async(None, "a", **{name: UNSUPPORTED})  # It is refused before a model is needed.
