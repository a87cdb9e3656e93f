"""Finds what belongs in `_compat`, of the kinds that ruff's SLF001 doesn't see. Usage: FOLDER

Those are imports of private names, private names looked up by a string, and patches.
"""

import ast
import sys
from pathlib import Path

LOOK_UPS = {"getattr", "hasattr", "setattr", "delattr", "attrgetter", "get", "vars"}
OWN = ("_abreast", "_kept", "_node", "_fields", "_exit_code")
"""Ours, and the documented ones of named tuples and IPython."""


def is_private(dotted):
    parts = dotted.split(".")
    return any(p[:1] == "_" and p[-2:] != "__" and not p.startswith(OWN) for p in parts)


def root_of(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


def faults_in(source):
    nodes, foreign = list(ast.walk(ast.parse(source))), set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), name.name]))
                if path.partition(".")[0] != "abreast":
                    foreign.add(name.asname or name.name.partition(".")[0])
                    if is_private(path):
                        yield node.lineno, f"imports `{path}`"
    foreign.discard("sys")  # Its hooks and streams are there to be set.
    for node in nodes:
        texts = []
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()) if root_of(node) in foreign:
                yield node.lineno, f"patches `{ast.unparse(node)}`"
            case ast.Call(func=ast.Name(id="setattr"), args=[owner, *_]) if (
                root_of(owner) in foreign
            ):
                yield node.lineno, f"patches `{ast.unparse(owner)}`"
            case ast.Call(func=ast.Name(id="Patch" | "Purpose")):
                yield node.lineno, "declares a patch"
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in LOOK_UPS:
                texts = node.args
            case ast.Subscript():
                texts = [node.slice]
        for text in (getattr(each, "value", None) for each in texts):
            if isinstance(text, str) and is_private(text) and not text.startswith("abreast."):
                yield node.lineno, f"looks up `{text}`"


if __name__ == "__main__":
    faults = [
        f"{file}:{line}: {fault}, which belongs in `_compat`"
        for file in sorted(Path(sys.argv[1]).rglob("*.py"))
        if "_compat" not in file.parts
        for line, fault in faults_in(file.read_bytes())
    ]
    sys.exit("\n".join(faults) or None)
