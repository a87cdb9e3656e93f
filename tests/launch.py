"""Runs scripts as a user would: plainly, or under the installed `abreast` command."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ABREAST = str(Path(sys.executable).with_name("abreast"))
ROOT = Path(__file__).parent.parent


def write(folder, source, name="script.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source).lstrip())
    return path


def run(*command, check=True, env=None, timeout=500, **options):
    """Runs a command to its end. With `check`, a failure shows all that it printed."""
    done = subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert not check or done.returncode == 0, f"exit {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def plain(script, *args, **options):
    return run(sys.executable, script, *args, **options)


def on_workers(count, script, *args, flags=(), **options):
    return run(ABREAST, "run", "-n", count, "--devices", "cpu", *flags, script, *args, **options)


def cases_on_workers(count, script, *args, env=None, **options):
    """The same, but quicker for a script that hides its imports, as one that loads cases does."""
    paths = Path(script).parent, (env or {}).get("PYTHONPATH"), os.environ.get("PYTHONPATH")
    env = {**(env or {}), "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    starter = Path(__file__).with_name("preloaded.py")
    return on_workers(count, starter, Path(script).stem, *args, env=env, **options)
