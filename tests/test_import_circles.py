"""No modules or packages import each other, in Python or in any crate.

A module is named by the tuple of its path, and an import is a pair of such names.
"""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def circles(imports):
    """Each circle as text. One import of each is taken out before the next is looked for."""
    graph, found = {}, []
    for importer, imported in sorted(imports):
        if importer != imported:
            graph.setdefault(importer, []).append(imported)
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return found
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            found.append(" -> ".join(map(".".join, circle)))
            graph[circle[0]].remove(circle[1])


def between_siblings(imports):
    """The imports as seen from where their paths part: a.b.c importing a.d.e is a.b and a.d."""
    for importer, imported in imports:
        for depth, (own, other) in enumerate(zip(importer, imported, strict=False), 1):
            if own != other:
                yield importer[:depth], imported[:depth]
                break


def modules_in(folder, pattern, stems_of_folders):
    found = {}
    for path in folder.rglob(pattern):
        name = folder.name, *path.relative_to(folder).with_suffix("").parts
        found[name[:-1] if path.stem in stems_of_folders else name] = path
    return found


def module_of(item, modules):
    while item and item not in modules:
        item = item[:-1]
    return item


def python_imports(package):
    """All imports within a package, wherever in a file they stand. Its `__init__` is exempt."""
    modules = modules_in(package, "*.py", {"__init__"})
    for name, path in modules.items():
        folder = package.name, *path.parent.relative_to(package).parts
        for node in ast.walk(ast.parse(path.read_text())) if len(name) > 1 else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = ()
                if isinstance(node, ast.ImportFrom):
                    start = folder[: len(folder) + 1 - node.level] if node.level else ()
                    start += tuple(node.module.split(".")) if node.module else ()
                for alias in node.names:
                    if imported := module_of((*start, *alias.name.split(".")), modules):
                        yield name, imported


def rust_code(path):
    """A file's code without its comments and unit tests, and with `a::{b, c}` as `a::b, a::c`."""
    code = re.split(r"#\[cfg\(test\)\]\s*mod \w+ \{", path.read_text())[0]
    code = re.sub(r"//.*", "", code)

    def spread(group):
        return ", ".join(group[1] + it.strip() for it in group[2].split(",") if it.strip())

    count = 1
    while count:
        code, count = re.subn(r"((?:\w+::)+)\{([^{}]*)\}", spread, code)
    return code


def rust_imports(source):
    """All paths within a crate, each followed through any `use` to the module that defines it."""
    modules = modules_in(source, "*.rs", {"lib", "mod"})
    codes = {name: rust_code(path) for name, path in modules.items() if name[-1] != "tests"}

    def absolute(path, module):
        parts = [part for part in path.split("::") if part != "self"]
        if parts[0] == "crate":
            return source.name, *parts[1:]
        while parts[:1] == ["super"]:
            module, parts = module[:-1], parts[1:]
        return *module, *parts

    origins = {}
    for name, code in codes.items():
        for used in re.findall(r"\buse ([^;]+);", code):
            for path, alias in re.findall(r"(\w+(?:::\w+)+)(?: as (\w+))?", used):
                origin = absolute(path, name)
                origins[(*name, alias or origin[-1])] = origin

    for name, code in codes.items():
        for path in re.findall(r"\b(?:crate|super)(?:::\w+)+", code):
            item, followed = absolute(path, name), set()
            while (head := item[: len(module_of(item, modules)) + 1]) in origins.keys() - followed:
                followed.add(head)
                item = origins[head] + item[len(head) :]
            yield name, module_of(item, modules)


def python_circles(package):
    imports = set(python_imports(package))
    return sorted({*circles(imports), *circles(set(between_siblings(imports)))})


def rust_circles(source):
    """A module may use the one that contains it, since that is how a type's methods are split."""
    return circles(set(between_siblings(rust_imports(source))))


def test_the_python_package():
    assert python_circles(ROOT / "python/potluck") == []


@pytest.mark.parametrize("crate", sorted(path.name for path in ROOT.glob("crates/*")))
def test_a_crate(crate):
    assert rust_circles(ROOT / "crates" / crate / "src") == []


@pytest.mark.parametrize(
    ("find", "files"),
    [
        (python_circles, {"a.py": "import top.b", "b.py": "def f():\n    from . import a"}),
        (
            python_circles,
            {
                "a/first.py": "from top.b import name",
                "a/second.py": "",
                "b.py": "if TYPE_CHECKING:\n    from top.a import second",
            },
        ),
        (rust_circles, {"a.rs": "use crate::{b::{self, B}, C};", "b/mod.rs": "crate::a::f();"}),
        (rust_circles, {"lib.rs": "pub use b::B;", "a.rs": "use crate::B;", "b.rs": "super::a::A"}),
    ],
)
def test_a_hidden_circle_is_found(tmp_path, find, files):
    for name, text in files.items():
        path = tmp_path / "top" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    [circle] = find(tmp_path / "top")
    assert set(circle.split(" -> ")) == {"top.a", "top.b"}
