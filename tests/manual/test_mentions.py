"""What the manual shows but no test can wait for: full-size presets, benchmarks and make's targets."""

import subprocess
import sys

import pytest

import raysim
from raysim.config.search_schema import SearchSpec
from raysim.config.specs import load_spec
from raysim.config.yaml_io import parse
from tests.manual.pages import PAGES, blocks, commands_in_prose, commands_of, file_named_by
from tests.support import ROOT

# The tests that follow the pages run these.
FOLLOWED = ("raysim", "pdflatex")
OTHERS = {tuple(words) for page in PAGES for words in commands_of(page) if words[0] not in FOLLOWED}
COMMANDS = sorted(OTHERS | {tuple(words) for page in PAGES for words in commands_in_prose(page)})
# These write into the repository, and take no --help. Other tests call their functions.
WRITERS = ("docs/make_reference.py", "tests/stored/make.py", "tests.engine.digests")


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_the_command_is_understood(words):
    match words:
        case ["raysim", "run", config, *overrides]:
            assert raysim.load_config(config, overrides).rounds
        case ["raysim", "tune", search, *overrides]:
            assert load_spec(SearchSpec, search, overrides).trials
        case ["raysim", "study", study, *overrides]:
            assert raysim.plan_study(study, overrides)
        case ["make", target]:
            assert subprocess.check_output(["make", "--dry-run", target], cwd=ROOT)
        case ["python", *_, writer] if writer in WRITERS:
            assert (ROOT / writer).exists() or (ROOT / f"{writer.replace('.', '/')}.py").exists()
        case ["python", *rest]:
            program = rest[: 1 + (rest[0] == "-m")]
            usage = subprocess.check_output([sys.executable, *program, "--help"], cwd=ROOT, text=True)
            assert [word for word in rest if word.startswith("--") and word not in usage] == []
        case _:
            pytest.fail("no test runs this command")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")])
def test_a_piece_of_yaml_loads_and_a_whole_file_is_used(page):
    used = " ".join(text for language, text in blocks(page) for text in text.splitlines()[language == "yaml" :])
    for block in blocks(page, "yaml"):
        if name := file_named_by(block):
            assert name in used
        elif "extends" in (values := parse(block, page)):
            assert raysim.plan_study(values)
        else:
            assert raysim.load_config(values).rounds
