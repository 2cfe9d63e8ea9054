"""Nothing loads a library from the working directory, which may be a downloaded model's folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import expertd
import pytest
from programs import BIN

PACKAGE = Path(expertd.__file__).parent
BINARIES = [*BIN.iterdir(), *PACKAGE.glob("*.so"), *BIN.parent.glob("client/*.so")]


@pytest.fixture
def decoys(tmp_path):
    """A folder with junk under the names of libraries."""
    needed = subprocess.check_output(["ldd", *BINARIES], text=True)
    for name in {"libcuda.so.1", *re.findall(r"(\S+) =>", needed)}:
        (tmp_path / name).write_text("junk")
    return tmp_path


@pytest.mark.parametrize("binary", BINARIES, ids=lambda path: path.name)
def test_every_search_path_is_absolute(binary):
    section = subprocess.check_output(["readelf", "--dynamic", binary], text=True)
    search_paths = re.findall(r"Library r(?:un)?path: \[(.*)\]", section)
    folders = [folder for path in search_paths for folder in path.split(":")]
    assert all(folder.startswith(("/", "$ORIGIN")) for folder in folders), folders


@pytest.mark.parametrize("program", ["expertd", "expertctl"])
def test_programs_ignore_junk_libraries(decoys, program):
    subprocess.run([BIN / program, "--version"], cwd=decoys, check=True)


def test_the_python_modules_ignore_junk_libraries(decoys):
    command = [sys.executable, "-c", "import expertd._native, expertd._checkpoint"]
    subprocess.run(
        command, cwd=decoys, env=os.environ | {"PYTHONPATH": str(PACKAGE.parent)}, check=True
    )
