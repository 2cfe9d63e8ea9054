"""The rules of the source tree, as docs/developing.md states them."""

import ast
import collections
import graphlib
import re
from pathlib import Path

from programs import ROOT

MAY_INCLUDE = {
    "server": {"kernels", "model", "net", "proto", "tensor", "base"},
    "client": {"model", "net", "proto", "tensor", "base"},
    "kernels": {"model", "tensor", "base"},
    "model": {"tensor", "base"},
    "net": {"base"},
    "proto": {"tensor", "base"},
    "tensor": {"base"},
    "base": set(),
}
# Of sm_90 and later.
NEWER_PTX = re.compile(
    r"wgmma\.|cp\.async\.bulk|cp_async_bulk|try_wait|elect\.sync|elect_sync|setmaxnreg"
    r"|griddepcontrol|barrier\.cluster|barrier_cluster|shared::cluster|\bmapa\b|stmatrix"
)


def files_in(*folders):
    """Their paths from the root."""
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return [p.relative_to(ROOT) for p in paths if p.is_file() and "__pycache__" not in p.parts]


def sources_in(*folders):
    return {path: (ROOT / path).read_text() for path in files_in(*folders)}


PRODUCT = sources_in(*MAY_INCLUDE)
PUBLIC_HEADERS = {f"expertd/{path.name}": path for path in PRODUCT if "include" in path.parts}


def includes_of(path):
    return re.findall(r'^#include [<"](.+?)[>"]', PRODUCT[path], re.MULTILINE)


def own_includes_of(path):
    found = (PUBLIC_HEADERS.get(name, Path(name)) for name in includes_of(path))
    return {header for header in found if (ROOT / header).is_file()} - {path}


def own_imports_of(path):
    for node in ast.walk(ast.parse(PRODUCT[path])):
        if isinstance(node, ast.ImportFrom) and node.level > 0:
            source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            modules = [source, *(source / alias.name for alias in node.names)]
            yield from PRODUCT.keys() & {module.with_suffix(".py") for module in modules}


def check_no_cycle(graph):
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()


def test_dependencies_point_down():
    for path in PRODUCT:
        top = path.parts[0]
        for header in own_includes_of(path):
            assert header.parts[0] in {top, *MAY_INCLUDE[top]}, f"{path} includes {header}"


def test_no_cycle_of_includes_between_files():
    check_no_cycle({path: own_includes_of(path) for path in PRODUCT})


def test_no_cycle_of_includes_between_folders():
    """A folder and those inside it are one unit, as seen from beside it."""
    graph = collections.defaultdict(set)
    for path in PRODUCT:
        for header in own_includes_of(path):
            pairs = zip(reversed(path.parents), reversed(header.parents), strict=False)
            if siblings := next(((a, b) for a, b in pairs if a != b), None):
                graph[siblings[0]].add(siblings[1])
    check_no_cycle(graph)


def test_no_cycle_of_python_imports():
    check_no_cycle({path: set(own_imports_of(path)) for path in PRODUCT if path.suffix == ".py"})


def test_grpc_and_cuda_stay_where_they_belong():
    for path in PRODUCT:
        for name in includes_of(path):
            if path.parts[0] in ("model", "kernels", "tensor", "base"):
                assert not re.search(r"grpc|protobuf|\.pb\.h", name), f"{path} includes {name}"
            if not path.is_relative_to("kernels/cuda"):
                assert not re.match(r"cuda|cub/", name), f"{path} includes {name}"


def test_only_the_architectures_have_their_own_ptx():
    code = {path: re.sub(r"//.*|#include.*", "", text) for path, text in PRODUCT.items()}
    holders = {path for path in code if path.suffix != ".txt" and NEWER_PTX.search(code[path])}
    assert holders
    assert not {path for path in holders if not path.is_relative_to("kernels/cuda/arch")}


def test_every_lock_is_one_that_clang_can_check():
    assert {path for path in PRODUCT if "std::mutex" in PRODUCT[path]} == {Path("base/mutex.h")}


def test_no_folder_is_crowded():
    files = collections.Counter(path.parent for path in files_in(*MAY_INCLUDE, "bench", "tests"))
    assert not {folder: count for folder, count in files.items() if count > 25}


def test_few_files_name_a_format():
    sources = sources_in(*MAY_INCLUDE, "bench", "cmake", "deploy", "examples", "scripts")
    naming = [path for path, text in sources.items() if "mxfp4" in f"{path}{text}".lower()]
    assert 0 < len(naming) <= 10, naming
