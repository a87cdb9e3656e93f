//! What a command knows of its installation: chiefly, which Python runs scripts.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::fs::Access;
use serde::de::DeserializeOwned;

use crate::Failure;

/// How the command was installed.
#[derive(Clone, Debug)]
pub struct Context {
    interpreter: Option<PathBuf>,
}

impl Context {
    /// The command of a wheel, running inside `interpreter`.
    pub fn in_python(interpreter: PathBuf) -> Self {
        Self { interpreter: Some(interpreter) }
    }

    /// The native binary, which looks for a Python only when it needs one.
    pub fn native() -> Self {
        Self { interpreter: None }
    }

    /// The Python that runs scripts: the wheel's own, or else the one that the shell would start.
    pub fn python(&self) -> Result<PathBuf, Failure> {
        self.interpreter
            .clone()
            .or_else(|| ["python3", "python"].into_iter().find_map(|name| on_path(name.as_ref())))
            .ok_or_else(|| {
                Failure::new("cannot find Python")
                    .cause("neither `python3` nor `python` is on PATH")
                    .hint("activate the environment that has torch and abreast")
            })
    }

    /// The words that run `main()` of a module of the Python package.
    ///
    /// Unlike `python -m`, they let no file in the working directory shadow a module.
    pub fn python_words(&self, module: &str) -> Result<Vec<OsString>, Failure> {
        let code = format!(
            "import sys; sys.path[0] or sys.path.pop(0); from {module} import main; sys.exit(main())"
        );
        Ok(vec![self.python()?.into(), "-c".into(), code.into()])
    }

    /// A command that starts this same `abreast` again.
    pub fn itself(&self) -> Result<Command, Failure> {
        if self.interpreter.is_none() {
            // Unlike the file's name, this still works after the file has been replaced.
            let mut command = Command::new("/proc/self/exe");
            command.arg0("abreast");
            return Ok(command);
        }
        Ok(command(&self.python_words("abreast.__main__")?, &[]))
    }

    /// Runs `main()` of a module of the Python package, and reads the JSON that it prints last.
    pub(crate) fn ask_python<T: DeserializeOwned>(&self, module: &str) -> Result<T, Failure> {
        let output = command(&self.python_words(module)?, &[]).stdin(Stdio::null()).output()?;
        let last = |bytes| String::from_utf8_lossy(bytes).lines().last().unwrap_or("").to_owned();
        serde_json::from_str(&last(&output.stdout))
            .map_err(|_| Failure::new("it cannot be imported").cause(last(&output.stderr)))
    }
}

/// The command line `words`, with `variables` set, or removed where there is no value.
pub(crate) fn command(words: &[OsString], variables: &[(OsString, Option<OsString>)]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    for (name, value) in variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command
}

/// The program that a shell would start for `name`.
pub(crate) fn on_path(name: &OsStr) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(name)).find(|p| is_executable(p))
}

pub(crate) fn is_executable(path: &Path) -> bool {
    path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok()
}
