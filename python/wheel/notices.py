"""Copies the licences of the libraries that go into a wheel, from wherever each of them was installed."""

import argparse
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

Notices = Iterator[tuple[Path, bytes]]  # a place under the wheel's licences, and its text


def is_notice(path: Path) -> bool:
    return path.is_file() and re.match(r"licen[cs]e|copying|notice|eula", path.name, re.IGNORECASE) is not None


def read(package: str, folder: Path, paths: Iterable[Path]) -> Notices:
    return ((package / path.relative_to(folder), path.read_bytes()) for path in paths if is_notice(path))


def of_python_package(file: Path) -> Notices:
    """A CUDA toolkit that was put together from wheels keeps their records in a folder of their own."""
    entry = re.compile(rf"/{re.escape(file.name)},.*,{file.stat().st_size}$", re.MULTILINE)
    for parent in file.parents:
        for record in [*parent.glob("*.dist-info/RECORD"), *parent.glob("dist-info/*/RECORD")]:
            if entry.search(record.read_text()):
                folder = next(record.parent.glob("licenses"), record.parent)
                yield from read(record.parent.stem, folder, folder.rglob("*"))
                return


def of_debian_package(file: Path) -> Notices:
    if shutil.which("dpkg-query") is None:
        return
    package = subprocess.run(["dpkg-query", "--search", file], capture_output=True, text=True).stdout.partition(":")[0]
    notice = Path("/usr/share/doc", package, "copyright")
    if notice.is_file():
        # It names the common licences in place of their text.
        common = re.findall(r"/usr/share/common-licenses/[\w.-]*\w", notice.read_text())
        yield from ((Path(package, each.name), each.read_bytes()) for each in [notice, *map(Path, common)])


def of_enclosing_tree(path: Path, trees: list[Path]) -> Notices:
    for tree in trees:
        if path.is_relative_to(tree):
            yield from read(tree.name, tree, tree.iterdir())


def of_header(file: Path) -> Notices:
    """A library that lies within another's package may have its notice nowhere else."""
    opening = re.match(rb"/\*.*?\*/", file.read_bytes(), re.DOTALL) if file.suffix == ".h" else None
    if opening and b"Copyright" in opening[0]:
        yield Path(file.stem, "NOTICE"), opening[0] + b"\n"


def collect(paths: list[Path], trees: list[Path], folder: Path) -> list[Path]:
    """Returns the paths for which it found nothing."""
    missing = []
    for path in paths:
        found = dict(of_python_package(path)) or dict(of_debian_package(path)) or dict(of_enclosing_tree(path, trees))
        if not found:
            missing.append(path)
        for place, text in [*found.items(), *of_header(path)]:
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            (folder / place).write_bytes(text)
    return missing


def real_path(text: str) -> Path:
    return Path(text).resolve()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("files", type=real_path, nargs="+", help="one or more of each library")
    parser.add_argument("--trees", type=real_path, nargs="*", default=[], help="folders with licences at their top")
    options = parser.parse_args()
    if missing := collect(options.files, options.trees, options.folder):
        sys.exit(f"found no licence for {', '.join(map(str, missing))}")
