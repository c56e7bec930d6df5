"""Copies the libraries that the extension needs into the package, under names of their own.

The loader takes any two libraries of one name for the same. So under its usual name, our copy would also be handed to
whoever asks for theirs later.
"""

import argparse
import shutil
import subprocess
from pathlib import Path


def private_name(library: Path) -> str:
    """The start stays, since tools such as threadpoolctl know a library by it."""
    return library.name.replace(".so", "-sumexp.so", 1)


def bundle(extension: Path, libraries: list[Path], patchelf: str) -> None:
    folder = extension.with_name("lib")
    folder.mkdir(exist_ok=True)
    renames = [word for library in libraries for word in ("--replace-needed", library.name, private_name(library))]
    for library in libraries:
        copy = shutil.copyfile(library, folder / private_name(library))
        for change in (["--set-soname", copy.name], ["--set-rpath", "$ORIGIN"], renames):
            subprocess.run([patchelf, *change, copy], check=True)
    subprocess.run([patchelf, *renames, extension], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patchelf")
    parser.add_argument("extension", type=Path)
    parser.add_argument("libraries", type=Path, nargs="+")
    options = parser.parse_args()
    bundle(options.extension, options.libraries, options.patchelf)
