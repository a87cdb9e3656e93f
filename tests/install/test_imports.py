"""The package's imports point down the table in docs/architecture.md, and form no cycle.

Those inside functions count too, and so does a module's name in a string, as for `sys.modules`.
"""

import ast
import re
from graphlib import TopologicalSorter

from launch import ROOT

PACKAGE = ROOT / "python/abreast"
FILES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}

# Pickled loaders name a function in `front` that must call `abreast.loader`.
KNOWN = {("abreast._loader.front", "abreast")}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        match node:
            case ast.Import(names=names):
                yield from (name.name for name in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                assert not level, f"{file} has a relative import"
                for path in (f"{module}.{name.name}" for name in names):
                    yield path if path in FILES or path == "abreast._native" else module
            case ast.Constant(value=str(text)) if text.startswith("abreast._"):
                yield text


def rows():
    table = (ROOT / "docs/architecture.md").read_text().partition("| `python/abreast/` |")[2]
    cells = re.findall(r"^\| (`.*?) \|", table.partition("\n\n")[0], re.MULTILINE)
    return {part: n for n, cell in enumerate(cells) for part in re.findall(r"`(\w+)`", cell)}


def part_of(module):
    return module.removeprefix("abreast.").partition(".")[0]


IMPORTS = {(own, other) for own in FILES for other in imports_of(FILES[own]) if other in FILES}


def test_every_part_has_a_row():
    assert set(map(part_of, FILES)) - set(rows()) == set()


def test_imports_point_down():
    row = rows()
    upward = {(a, b) for a, b in IMPORTS - KNOWN if row[part_of(b)] < row[part_of(a)]}
    assert upward == set()


def test_neither_modules_nor_parts_import_each_other_in_a_cycle():
    for name in (str, part_of):
        sorter = TopologicalSorter()
        for own, other in sorted(IMPORTS - KNOWN):
            if name(own) != name(other):
                sorter.add(name(own), name(other))
        assert list(sorter.static_order())  # It raises an error that names the cycle.


def test_no_exception_outlives_its_import():
    assert set() == KNOWN - IMPORTS
