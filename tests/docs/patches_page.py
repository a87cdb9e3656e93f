"""Prints docs/patches.md, from the list in `abreast._compat.patched`."""

from abreast._compat.patched import PURPOSES

HEAD = """# What we patch

<!-- Made by `make docs` from python/abreast/_compat/patched.py. -->

Running a script that nobody edited takes private parts of torch and of CPython, and patches to
both. They are all in `python/abreast/_compat`, and `make lint` keeps them there. Patches last as
long as the process, change no file, and are made only when the script imports what they are for.
`import abreast` makes none.

Each private name is looked up as its file in `_compat` is imported, and each patch first checks
that its target is there and takes the parameters that it relies on. A version that fails a check
stops the run with `cannot work with torch …`, and the name, unless a row below says otherwise. No
check can see a changed meaning: that is what the
[tested versions](getting-started.md#tested-versions) are for.

| When | Why | What is replaced |
|---|---|---|"""


def names_of(purpose):
    by_owner = {}
    for patch in purpose.patches:
        by_owner.setdefault(patch.owner.replace(":", "."), []).extend(patch.names.split())
    for owner, names in by_owner.items():
        if len(names) == 1:
            yield f"`{owner}.{names[0]}`"
        else:
            yield f"of `{owner}`, " + ", ".join(f"`{name}`" for name in names)


def page():
    rows = (f"| {each.when} | {each.why} | {'; '.join(names_of(each))} |" for each in PURPOSES)
    return "\n".join([HEAD, *rows, ""])


if __name__ == "__main__":
    print(page(), end="")
