//! What the workers run: a Python script, a Python module, or any executable.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::context::{is_executable, on_path};
use crate::{Context, Failure};

/// The end of a command line, which names a program and its arguments.
#[derive(Clone, Debug, clap::Args)]
pub struct Target {
    /// Take SCRIPT as the name of a module, as `python -m` does
    #[arg(short)]
    module: bool,

    /// A Python script or an executable, then its arguments, which are passed on untouched
    #[arg(value_names = ["SCRIPT", "ARGS"], required = true, trailing_var_arg = true)]
    #[arg(num_args = 1.., value_hint = clap::ValueHint::CommandWithArguments)]
    words: Vec<OsString>,
}

impl Target {
    /// The first of the script's arguments that looks like one of abreast's own options.
    pub fn misplaced_option(&self) -> Option<&str> {
        let mut words =
            self.words.iter().skip(1).filter_map(|word| word.to_str()?.split('=').next());
        words.find(|word| ["-n", "--restarts", "--devices", "--explain"].contains(word))
    }

    /// The program that was named, if there is one.
    pub fn program(&self) -> Result<Program, Failure> {
        let (name, args) = self.words.split_first().expect("clap requires a word");
        if self.module { Ok(Program::module(name, args)) } else { Program::file(name, args) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Script,
    Module,
    Executable,
}

/// A program and its arguments.
#[derive(Clone, Debug)]
pub struct Program {
    kind: Kind,
    name: OsString,
    args: Vec<OsString>,
}

impl Program {
    /// A Python module, run as `python -m` would.
    pub fn module(name: impl Into<OsString>, args: &[impl AsRef<OsStr>]) -> Self {
        let args = args.iter().map(Into::into).collect();
        Self { kind: Kind::Module, name: name.into(), args }
    }

    /// A Python script or an executable, told apart by its name and its first bytes.
    pub fn file(name: impl AsRef<Path>, args: &[impl AsRef<OsStr>]) -> Result<Self, Failure> {
        let (name, args) = (name.as_ref(), args.iter().map(Into::into).collect::<Vec<_>>());
        if is_interpreter(name) {
            let rest = args.join(OsStr::new(" "));
            return Err(cannot_run(name)
                .cause("abreast starts Python itself")
                .hint(format!("leave it out: `abreast run {}`", rest.display())));
        }
        let is_bare = name.parent() == Some(Path::new(""));
        let found = (is_bare && !name.exists()).then(|| on_path(name.as_os_str())).flatten();
        let path = found.unwrap_or_else(|| name.to_owned());
        let kind = kind_of(&path)?;
        // Without a slash, `exec` would search PATH and miss the file that was meant.
        let path = if kind == Kind::Executable { Path::new(".").join(path) } else { path };
        Ok(Self { kind, name: path.into(), args })
    }

    /// Whether it runs under the Python bootstrap, whose first process forks the other workers.
    pub fn is_python(&self) -> bool {
        self.kind != Kind::Executable
    }

    /// The command line of a worker.
    pub(super) fn words(&self, context: &Context) -> Result<Vec<OsString>, Failure> {
        self.words_under("abreast._commands.worker", context)
    }

    /// The command line of a worker whose Python starts in the module `bootstrap`.
    pub(super) fn words_under(
        &self,
        bootstrap: &str,
        context: &Context,
    ) -> Result<Vec<OsString>, Failure> {
        let mut words = match self.kind {
            Kind::Executable => vec![],
            Kind::Script | Kind::Module => context.python_words(bootstrap)?,
        };
        words.extend((self.kind == Kind::Module).then(|| "-m".into()));
        words.push(self.name.clone());
        words.extend(self.args.iter().cloned());
        Ok(words)
    }
}

/// The name as it was given; the alternate form, `{:#}`, has the arguments too.
impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name.display();
        if !f.alternate() {
            return name.fmt(f);
        }
        write!(f, "{}{name}", if self.kind == Kind::Module { "-m " } else { "" })?;
        self.args.iter().try_for_each(|arg| write!(f, " {}", arg.display()))
    }
}

fn is_interpreter(path: &Path) -> bool {
    let version = path.file_name().and_then(|name| name.to_str()?.strip_prefix("python"));
    version.is_some_and(|v| v.chars().all(|c| c.is_ascii_digit() || c == '.')) && !path.is_dir()
}

fn kind_of(path: &Path) -> Result<Kind, Failure> {
    let metadata = path.metadata().map_err(|error| unreadable(path, &error))?;
    if metadata.is_dir() {
        return if path.join("__main__.py").is_file() {
            Ok(Kind::Script)
        } else {
            Err(cannot_run(path)
                .cause("it is a folder with no `__main__.py`")
                .hint("name a script"))
        };
    }
    if !metadata.is_file() {
        return Err(cannot_run(path)
            .cause("it is not a regular file, so only one worker could read it")
            .hint("save the script to a file"));
    }
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(256).read_to_end(&mut start));
    read.map_err(|error| unreadable(path, &error))?;
    let first_line = String::from_utf8_lossy(start.split(|&b| b == b'\n').next().unwrap_or(&[]));
    let is_native = start.starts_with(b"\x7fELF");
    let is_foreign_script = first_line.starts_with("#!") && !first_line.contains("python");
    match path.extension().and_then(OsStr::to_str) {
        Some("py" | "pyc" | "pyz" | "ipynb") => Ok(Kind::Script),
        _ if !is_native && !is_foreign_script => Ok(Kind::Script),
        _ if is_executable(path) => Ok(Kind::Executable),
        _ => Err(cannot_run(path)
            .cause("it is not Python, and may not be executed")
            .hint(format!("allow that: `chmod +x {}`", path.display()))),
    }
}

fn cannot_run(path: &Path) -> Failure {
    Failure::usage(format!("cannot run `{}`", path.display()))
}

fn unreadable(path: &Path, error: &io::Error) -> Failure {
    if error.kind() != io::ErrorKind::NotFound {
        return cannot_run(path).cause(error);
    }
    let whole = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let failure = cannot_run(path).cause(format!("no such file: {}", whole.display()));
    let text = path.to_string_lossy();
    if PathBuf::from(text.replace('.', "/") + ".py").is_file() && text.contains('.') {
        failure.hint(format!("to run a module, use `-m {text}`"))
    } else if let Some(near) = nearest_neighbour(path) {
        failure.hint(format!("did you mean `{}`?", near.display()))
    } else {
        failure.hint("check the path; abreast's own flags go before it, the script's after it")
    }
}

fn nearest_neighbour(path: &Path) -> Option<PathBuf> {
    let folder = path.parent()?;
    let entries = Path::new(".").join(folder).read_dir().ok()?.take(10_000).flatten();
    let names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    let near = crate::say::nearest(path.file_name()?.to_str()?, names.iter().map(String::as_str))?;
    Some(folder.join(near))
}
