"""Defaults from `pyproject.toml` and the environment; help and completions."""

import pytest
from launch import ABREAST

REPORT = """
    names = ["SEED", "EXPLAIN", "BATCH_NORM", "DRAWS"]
    print(abreast.workers(), *(os.environ.get(f"ABREAST_{name}") for name in names))
"""
SETTINGS = '[tool.abreast]\nworkers = 3\nseed = 5\nexplain = true\nbatch-norm = "local"\n'


def test_a_flag_beats_a_variable_which_beats_the_project(project):
    project.write(SETTINGS, "pyproject.toml", prelude="")
    project.write("[project]\nname = 'inner'\n", "inner/pyproject.toml", prelude="")
    script = project.write(REPORT)

    def seen(*flags, **env):
        return project.run(*flags, script, env=env, cwd=project.folder / "inner").stdout

    assert seen() == "3 5 1 local exact\n"
    variables = {"ABREAST_WORKERS": "2\r", "ABREAST_EXPLAIN": "0", "ABREAST_DRAWS": "independent"}
    assert seen(**variables) == "2 5 None local independent\n"
    assert seen("-n1", "--seed", "6", "--explain", **variables) == "1 6 1 local independent\n"
    assert project.plain(script, env={"ABREAST_WORKERS": "2"}).stdout.startswith("1 ")


def test_a_byte_order_mark_and_crlf_change_nothing(project):
    for name, text in [
        ("pyproject.toml", SETTINGS),
        ("script.py", project.write(REPORT).read_text()),
    ]:
        (project.folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert project.run("script.py").stdout == "3 5 1 local exact\n"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("restart = 2", "did you mean `restarts`?"),
        ("hang_timout = 2", "did you mean `hang-timeout`?"),
        ("colour = 1", "the keys are workers, "),
        ("workers = 0", "at least 1 worker"),
        ("draws = 'fast'", "it must be `exact` or `independent`"),
        ("hang-timeout = '10 parsecs'", "`parsecs` is no unit of time"),
        ("explain = 'maybe'", "`true` or `false`"),
        ("seed = ", "line 2"),
    ],
)
def test_a_wrong_setting_is_an_error_that_names_its_file(project, line, complaint):
    file = project.write(f"[tool.abreast]\n{line}\n", "pyproject.toml", prelude="")
    project.write(REPORT)
    done = project.run("script.py")
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr
    assert str(file) in done.stderr
    assert project.run("--help").returncode == 0


def test_a_wrong_variable_is_named(project):
    project.write(REPORT)
    done = project.run("script.py", env={"ABREAST_SEED": "x", "ABREAST_RESTART": "1"})
    assert done.returncode == 2
    assert "`x` is not valid for ABREAST_SEED" in done.stderr
    assert "did you mean ABREAST_RESTARTS?" in done.stderr


def test_help_has_examples(project):
    for words in (["--help"], ["run", "--help"], ["completions", "-h"]):
        assert "Examples:\n  abreast " in project.command(ABREAST, *words).stdout


def test_bash_completes_commands_and_flags(project):
    def offered(*words):
        line = f"""source <({ABREAST} completions bash)
            COMP_WORDS=(abreast {" ".join(words)}) COMP_CWORD={len(words)}
            _abreast abreast {words[-1]} {("abreast", *words)[-2]}; echo ${{COMPREPLY[@]}}"""
        return project.command("bash", "-c", line).stdout.split()

    assert offered("ru") == ["run"]
    assert offered("ke") == ["kernel"]
    assert offered("run", "--hang") == ["--hang-timeout"]
