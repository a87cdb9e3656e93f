"""Prints docs/python-api.md, from the signatures and docstrings of the public names.

Names are looked up as a script would find them, so the page is the same wherever they are defined.
"""

import ast
import inspect
import re
import textwrap
import typing
from itertools import pairwise

import abreast
import abreast.backend

WIDTH = 88
HEAD = """\
<!-- `make docs` makes this page from the docstrings. Change those, and not this file. -->

# Python API

A script under `abreast run` needs none of these names. They are for options, for checkpoints and
for other launchers. `abreast.__version__` is the release's number.
"""
COLUMNS = {"Args": "| Argument | Meaning |", "Raises": "| Raises | When |"}


def definition_of(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def as_markdown(docstring):
    """A docstring is Markdown already, but for its `Args:` and `Raises:`, which become tables."""

    def table(section):
        rows = re.findall(r"^    ([*\w]+): (.*(?:\n {8}.*)*)", section[2], re.MULTILINE)
        lines = [f"| `{name}` | {' '.join(text.split())} |" for name, text in rows]
        return "\n".join([COLUMNS[section[1]], "|---|---|", *lines])

    return re.sub(r"^(Args|Raises):((?:\n    .+)+)", table, docstring, flags=re.MULTILINE)


def signature(name, function):
    """With the annotations as they are written: evaluated, they would name private modules."""
    written = ast.unparse(function.args).replace("=", " = ").replace("'", '"')
    between = r", (?![^\[\]]*\])"  # A comma that is not inside an annotation's brackets.
    parameters = [each for each in re.split(between, written) if each not in ("", "self")]
    result = " -> " + ast.unparse(function.returns).strip("'")
    if function.decorator_list:  # A property.
        return name + result.replace(" ->", ":")
    if len(line := f"{name}({', '.join(parameters)}){result}") <= WIDTH:
        return line
    return "".join([f"{name}(\n", *(f"    {each},\n" for each in parameters), f"){result}"])


def function_entry(name, node):
    yield f"### `{name}`"
    yield f"```pyi\n{signature(name, node)}\n```"
    yield as_markdown(ast.get_docstring(node))


def exception_entry(name, kind):
    node = definition_of(kind)
    yield f"### `{name}`"
    yield f"Derives from `{kind.__base__.__name__}`. {as_markdown(ast.get_docstring(node))}"
    for field, text in pairwise(node.body):
        if isinstance(field, ast.AnnAssign):
            yield f"`{field.target.id}: {ast.unparse(field.annotation)}`: {text.value.value}"


def paragraphs():
    public = {f"abreast.{name}": getattr(abreast, name) for name in sorted(abreast.__all__)}
    yield HEAD.strip()
    yield "## Functions"
    for name, function in public.items():
        if inspect.isfunction(function):
            yield from function_entry(name, definition_of(function))

    run = definition_of(typing.get_type_hints(abreast.resume)["return"])
    yield f"## `{run.name}`"
    yield f"What `abreast.resume` returns. {ast.get_docstring(run)}"
    for node in run.body:
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            yield from function_entry(f"run.{node.name}", node)

    yield "## Exceptions"
    for name, kind in public.items():
        if inspect.isclass(kind):
            yield from exception_entry(name, kind)

    yield "## `abreast.backend`"
    yield inspect.getdoc(abreast.backend)


if __name__ == "__main__":
    print("\n\n".join(paragraphs()))
