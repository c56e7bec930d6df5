"""The manual's examples run, in the order of their page, and its links lead somewhere."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages(condition):
    return pytest.mark.parametrize("page", [page for page in PAGES if condition(page)], ids=lambda page: page.name)


@pages(lambda page: blocks(page, "python"))
def test_python_examples_run(page):
    names = {}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)


@pages(lambda page: any("<sumexp/sumexp.hpp>" in block for block in blocks(page, "cpp")))
def test_cpp_examples_compile(page):
    for block in blocks(page, "cpp"):
        if "<sumexp/sumexp.hpp>" in block:  # the others are fragments
            compiler = ["g++", "-std=c++20", "-fsyntax-only", f"-I{ROOT}/include", "-xc++", "-"]
            subprocess.run(compiler, input=block, text=True, check=True)


@pages(Path.exists)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
