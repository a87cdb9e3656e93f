"""The manual's examples run, and what it names exists. docs/contributing.md gives the rules."""

import os
import re
import shutil
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import patches_page
import pytest
from launch import ABREAST, ROOT, on_workers, run
from pages import PAGES, anchors, blocks, code_spans, links

# Commands that are not run here, and why.
LEFT_OUT = {
    r"(pip|uv|git|cd|cargo|source|\.|python3? -m (venv|pip)) ": "installs: make test-install",
    r"make ": "only the target's existence is checked",
    r"(torchrun|mpiexec|srun|sbatch|kubectl) |.*scontrol": "needs a cluster: tests/launchers",
    r".*\bexamples/": "long: tests/examples",
    r".*\btarget/release/": "needs a Rust program: crates/abreast-candle/tests",
    r"abreast (demo|doctor|top)\b": "has tests of its own",
}
OLD_WEIGHTS = ROOT / "crates/abreast-store/tests/samples/wrapped-legacy.pt"

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands_in(page):
    return [command for block in blocks(page) for command in block.commands]


def commands_to_run(page):
    commands = (command for block in blocks(page) if block.runs for command in block.commands)
    return [command for command in commands if not any(re.match(p, command) for p in LEFT_OUT)]


def scripts_in(page):
    return {block.file_name: block.text for block in blocks(page) if block.file_name}


def stand_in_for(command):
    """For a page with no script of its own. Only `check` needs one that pays for torch's import."""
    if command.startswith("abreast check "):
        return scripts_in(ROOT / "docs/getting-started.md")
    return {"train.py": "print('trained')"}


@cache
def sources():
    files = [*ROOT.glob("python/**/*.py"), *ROOT.glob("crates/*/src/**/*.rs")]
    return "".join(path.read_text() for path in files)


@cache
def help_of(*command):
    return run(ABREAST, *command, "--help").stdout


def subcommands(*command):
    listed = help_of(*command).partition("Commands:\n")[2].partition("\n\n")[0]
    return [name for name in re.findall(r"^  (\w+)", listed, re.MULTILINE) if name != "help"]


def flags_of(*command):
    own = set(re.findall(r"--[a-z][a-z-]*", help_of(*command)))
    return own.union(*(flags_of(*command, name) for name in subcommands(*command)))


@every_page
def test_links_lead_somewhere(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@every_page
def test_no_two_headings_have_one_anchor(page):
    assert [anchor for anchor, count in Counter(anchors(page)).items() if count > 1] == []


def test_readme_lists_every_page():
    index = (ROOT / "README.md").read_text().partition("\n## Manual\n")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in index] == []


def test_pages_that_the_sources_name_exist():
    named = set(re.findall(r"\bdocs/[\w-]+\.md", sources()))
    assert named and not [name for name in named if not (ROOT / name).exists()]


def test_python_api_is_that_of_todays_docstrings():
    made = run(sys.executable, Path(__file__).with_name("python_api.py")).stdout
    assert (ROOT / "docs/python-api.md").read_text() == made, "out of date: run `make docs`"


def test_the_page_of_patches_is_todays():
    assert (ROOT / "docs/patches.md").read_text() == patches_page.page(), "run `make docs`"


@every_page
def test_commands_and_their_flags_exist(page):
    for text in code_spans(page) + commands_in(page):
        if used := re.search(r"(?:^| )abreast ([a-z]+)\b(.*)", text):
            if used[1] == "help" or not re.match(r"(\w+=\S+ )*abreast ", text):
                continue
            assert used[1] in subcommands(), text
            before_script = re.split(r"\.py\b|\bSCRIPT\b", used[2])[0]
            assert set(re.findall(r"--[a-z][a-z-]*", before_script)) <= flags_of(used[1]), text


def test_reference_has_every_command_and_exactly_the_flags_of_run():
    reference = (ROOT / "docs/reference.md").read_text()
    table = reference.partition("## Flags of `abreast run`")[2].partition("\n## ")[0]
    offered = re.findall(r"^ +(?:-\w, )?(--[a-z-]+)", help_of("run"), re.MULTILINE)
    assert set(re.findall(r"`(--[a-z-]+)", table)) == set(offered) - {"--help"}
    assert subcommands() and all(f"`abreast {name}" in reference for name in subcommands())


@every_page
def test_make_targets_exist(page):
    rules = "".join(path.read_text() for path in [ROOT / "Makefile", *ROOT.glob("mk/*.mk")])
    for text in code_spans(page) + commands_in(page):
        if used := re.match(r"make ([a-z-]+)", text):
            assert f"\n{used[1]}:" in rules, text


def test_troubleshooting_quotes_real_messages():
    source = re.sub(r'"\n\s*f?"|\\\n\s*', "", sources())  # Joins strings that span lines.
    page = (ROOT / "docs/troubleshooting.md").read_text()
    cells = re.findall(r"^\| (`.+?`) \|", page, re.MULTILINE)
    messages = re.findall(r"`([^`]+)`", " ".join(cells))
    pieces = [piece.strip() for message in messages for piece in message.split("…")]
    assert pieces and not [piece for piece in pieces if piece not in source]


def test_python_fragments_run_on_two_workers(tmp_path):
    fragments = []
    for page in PAGES:
        for number, block in enumerate(blocks(page)):
            if block.language == "python" and block.runs and not block.file_name:
                fragments.append(tmp_path / f"{page.stem}-{number}" / "fragment.py")
                fragments[-1].parent.mkdir()
                fragments[-1].write_text(block.text)
    done = on_workers(2, Path(__file__).with_name("snippets.py"), *fragments)
    assert fragments and all(f"ran {path}" in done.stdout for path in fragments)


@pytest.mark.parametrize("page", [*filter(commands_to_run, PAGES)], ids=lambda page: page.name)
def test_commands_run(page, tmp_path):
    env = {
        "PATH": f"{Path(ABREAST).parent}:{os.environ['PATH']}",
        "ABREAST_DEVICES": "cpu",
        "ABREAST_RUNS_DIR": str(tmp_path / "runs"),
    }
    for command in commands_to_run(page):
        for name, text in (stand_in_for(command) | scripts_in(page)).items():
            (tmp_path / name).write_text(text)
        assert re.match(r"(\w+=\S+ )*(abreast|python) ", command), f"mark as not run: {command}"
        if weights := re.search(r"checkpoint import (\S+)", command):
            shutil.copy(OLD_WEIGHTS, tmp_path / weights[1])
        run("bash", "-c", command, cwd=tmp_path, env=env, input="")
