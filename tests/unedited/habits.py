"""What scripts do around their models. It never asks for its rank.

It runs in an empty folder, plainly or on workers, and prints what each case has returned as JSON.
"""

import copy
import csv
import datetime
import gzip
import json
import logging
import logging.handlers
import multiprocessing
import os
import pickle
import secrets
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import traceback
import uuid
import zipfile
from importlib.util import find_spec
from pathlib import Path

import abreast
import filelock
import numpy as np
import pytest
import safetensors.torch
import torch
from abreast._engine import traffic
from abreast._runtime.place import place
from abreast._transport import connect
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, Dataset
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

torch.set_default_dtype(torch.float64)


def everyones(value):
    if abreast.workers() == 1:
        return [value]
    return [pickle.loads(said) for said in connect().exchange(pickle.dumps(value), "comparing")]


def is_shared(value):
    return all(each == value for each in everyones(value))


class Work(TorchDispatchMode):
    """Whether every product within it had this worker's part of 12 rows."""

    def __init__(self):
        super().__init__()
        self.rows = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        if func is torch.ops.aten.addmm.default and not args[1].is_meta:
            self.rows.add(len(args[1]))
        return func(*args, **(kwargs or {}))

    @property
    def is_split(self):
        return self.rows == {12 // abreast.workers()}


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))


def rounded(tensor):
    return round(tensor.sum().item(), 9)


def case_a_teacher_a_copy_a_slice_and_a_model_for_each_trial():
    teacher, found = mlp().eval().requires_grad_(False), []
    for _trial in range(2):
        student, x = mlp(), torch.randn(12, 4)
        with Work() as work:
            (student(x) - teacher(x)).square().mean().backward()
            found += [copy.deepcopy(student)(x), student[:2](x), student[:2](x)]
        assert work.is_split
        found.append(student[0].weight.grad)
    return [rounded(tensor.abs()) for tensor in found]


def case_compiled_models():
    model, other, x, found = mlp().eval(), mlp().eval(), torch.randn(12, 4), []
    step = torch.compile(lambda x: model(x).tanh(), backend="eager", fullgraph=True)
    for call in (step, torch.compile(other, backend="eager", fullgraph=True), step, model):
        before = traffic["gather"]
        found.append(rounded(call(x)))
        assert traffic["gather"] > before or abreast.workers() == 1
    return found


class Embedded(Dataset):
    """Calls a module of its own, and counts its loads where no other worker hears of it."""

    def __init__(self):
        self.layer = nn.Linear(3, 4)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        loads.append(index)
        return self.layer(torch.randn(5, 3)).detach().mean(0)


loads = []


def case_a_dataset_is_loaded_once_and_its_module_left_alone():
    dataset, model, found = Embedded(), mlp(), []
    for processes in (0, 1):
        found += [rounded(model(x)) for x in DataLoader(dataset, 12, True, num_workers=processes)]
    assert dataset.layer._compiled_call_impl is None
    return found, sum(everyones(len(loads)))


def case_folders_and_rolling_files():
    for number in range(20):
        if not os.path.exists("runs"):  # noqa: PTH110
            os.makedirs("runs/deep")  # noqa: PTH103
        folder = Path("runs", f"version_{len(os.listdir('runs'))}")  # noqa: PTH208
        folder.mkdir()
        (folder / "part").write_text(str(number))
        (folder / "part").replace(folder / "whole")
        (folder / "whole").touch()
    shutil.copytree("runs/version_3", "best")
    shutil.move("best/whole", "best/final")
    shutil.rmtree("runs/version_4")
    Path("latest").symlink_to("best")
    for call, error in [
        (Path("runs").mkdir, FileExistsError),
        (Path("no").unlink, FileNotFoundError),
    ]:
        with pytest.raises(error):
            call()
    with pytest.raises(FileExistsError, match="best/final"):
        Path("best/final").open("x").close()
    return Path("latest/final").read_text()


def case_a_table_that_is_read_while_it_grows():
    seen = []
    logging.getLogger("mine").addHandler(logging.FileHandler("train.log"))
    with Path("table.csv").open("a", newline="") as table:
        for number in range(200):
            csv.writer(table).writerow([number, "é"])
            table.flush()
            logging.getLogger("mine").warning("step %d", number)
            seen.append((Path("table.csv").stat().st_size, len(Path("train.log").read_text())))
            assert table.tell() == seen[-1][0]
    with Path("table.csv").open("r+b") as table:
        table.write(table.read(3) * 2)
        table.seek(0)
        return seen, table.read(12).hex()


def case_arrays_and_archives():
    values = np.arange(100_000.0)
    np.save("one.npy", values), np.savez("two.npz", values), np.savetxt("three.txt", values[:9])
    values.tofile("four.bin")
    mapped = np.memmap("five.bin", float, "w+", shape=9)
    mapped[:] = 7
    mapped.flush()
    with gzip.open("six.gz", "wt") as file:
        file.write("six")
    with tarfile.open("seven.tar", "w") as archive:
        archive.add("three.txt")
    with zipfile.ZipFile("two.npz", "a") as archive:
        archive.writestr("note", "eight")
    safetensors.torch.save_file({"x": torch.ones(3)}, "nine.safetensors")
    read = np.load("one.npy"), np.load("two.npz")["arr_0"], np.fromfile("four.bin"), mapped
    texts = (
        gzip.decompress(Path("six.gz").read_bytes()).decode(),
        zipfile.ZipFile("two.npz").namelist(),
    )
    return (
        [*map(np.sum, read)],
        texts,
        rounded(safetensors.torch.load_file("nine.safetensors")["x"]),
    )


def case_h5py():
    if not find_spec("h5py"):
        return "not installed"
    import h5py

    for mode in "waa":
        with h5py.File("ten.h5", mode) as file:
            file[f"part {len(file)}"] = np.arange(3.0)
    with h5py.File("ten.h5") as file:
        return list(file)


def case_temporary_files_and_locks():
    with tempfile.TemporaryDirectory(dir=".") as folder:
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            file.write("kept")
        descriptor, name = tempfile.mkstemp(dir=folder)
        os.write(descriptor, b"too")
        os.close(descriptor)
        with filelock.FileLock(f"{folder}/lock"), Path("locked.txt").open("a") as log:
            log.write("once\n")
        assert is_shared((folder, file.name, name))
        return Path(file.name).read_text(), Path(name).read_text(), Path("locked.txt").read_text()


def case_a_file_that_is_written_by_another_handle_a_child_or_a_mapping():
    with tempfile.NamedTemporaryFile() as file, tempfile.TemporaryFile() as output:
        Path(file.name).write_text("by name")
        subprocess.run(["echo", "by a child"], stdout=output, check=True)
        output.seek(0)
        found = [file.read().decode(), output.read().decode()]
    with Path("tail").open("w", buffering=1) as writer, Path("tail").open() as reader:
        for number in range(3):
            print(number, file=writer)
            found.append(reader.read())
    for number in range(10):
        mapped = np.memmap("tokens.bin", np.uint8, "w+", shape=20_000)
        for index in range(len(mapped)):
            mapped[index] = number
        del mapped
        found.append(int(np.memmap("tokens.bin", np.uint8, "r")[-1]))
    return found


def case_rotating_logs_and_a_cache_of_its_own():
    if not Path(".cache/mine").exists():
        Path(".cache/mine").mkdir(parents=True)
    log = logging.getLogger("rotating")
    log.addHandler(logging.handlers.RotatingFileHandler("rolls.log", maxBytes=50, backupCount=99))
    log.addHandler(logging.handlers.WatchedFileHandler("watched.log"))
    for number in range(40):
        log.warning("%d%s", number, "." * place().rank)
    return sorted(int(n) for file in Path().glob("rolls.log*") for n in file.read_text().split())


def case_commands():
    code = os.system("echo one >> calls.txt; exit 3")
    with Path("calls.txt").open("a") as calls:
        subprocess.run(["echo", "two"], stdout=calls, check=True)
    with subprocess.Popen("tee -a calls.txt", shell=True, stdin=-1, stdout=-1, text=True) as child:
        answer = child.communicate("three\n")
    with pytest.raises(subprocess.CalledProcessError) as failure:
        subprocess.check_output("echo four; false", shell=True)
    with pytest.raises(FileNotFoundError):
        subprocess.Popen(["no-such-program"])
    assert is_shared(subprocess.getoutput("echo $$"))
    dump = "import pickle, sys; pickle.dump(bytes(300_000), sys.stdout.buffer)"
    with subprocess.Popen([sys.executable, "-c", dump], stdout=subprocess.PIPE) as dumper:
        os.fstat(dumper.stdout.fileno())
        assert pickle.load(dumper.stdout) == bytes(300_000)
    lines = list(os.popen("cat calls.txt"))
    return code, answer, child.returncode, failure.value.output.decode(), lines


def case_a_library_takes_no_thread_for_a_fork():
    library = {"os": os}
    exec(compile("pid = lambda: os.getpid()", "/site-packages/pool/forks.py", "exec"), library)
    first, later = library["pid"](), []
    (thread := threading.Thread(target=lambda: later.append(library["pid"]()))).start()
    thread.join()
    assert is_shared(f"{first}") and first == library["pid"]() != os.getppid()
    return first == later[0], later[0] != first, later[0] in {first}


def case_what_is_learnt_from_outside():
    clocks = time.time(), time.monotonic_ns(), time.perf_counter(), datetime.datetime.now()
    assert is_shared((clocks, time.strftime("%c"), os.getpid()))
    assert is_shared((uuid.uuid4(), uuid.uuid1(), os.urandom(8), secrets.token_hex()))
    assert type(clocks[3]) is datetime.datetime and abs(clocks[3].timestamp() - clocks[0]) < 5
    assert pickle.loads(pickle.dumps((time.time, open))) == (time.time, open)
    turns, end = 0, time.monotonic() + 0.3
    while time.monotonic() < end:
        turns += 1
    assert is_shared(turns)
    for _ in tqdm(range(1000), mininterval=0, file=sys.stderr, leave=False):
        pass
    return uuid.uuid4() != uuid.uuid4()


def case_a_database():
    database = sqlite3.connect("results.db")
    database.row_factory = sqlite3.Row
    database.executescript("create table steps (number integer primary key, luck)")
    with database:
        added = database.executemany("insert into steps (luck) values (random() + ?)", [[0]] * 3)
    with pytest.raises(sqlite3.IntegrityError), database:
        database.execute("insert into steps values (9, 0)")
        assert database.in_transaction
        database.execute("insert into steps values (9, 0)")
    rows = sqlite3.connect("results.db").execute("select * from steps").fetchall()
    assert is_shared(rows)
    return (
        added.rowcount,
        len(rows),
        dict(database.execute("select count(*) as n from steps").fetchone()),
    )


def case_queries_in_an_order_that_differs_by_worker():
    database = sqlite3.connect("orders.db")
    database.execute("create table sizes (small, large)")
    database.execute("insert into sizes values (1, 2)")  # Not committed.
    columns = ["small", "large"][:: -1 if place().rank % 2 else 1]
    return {name: database.execute(f"select {name} from sizes").fetchall() for name in columns}


def case_tensorboard():
    with SummaryWriter("board") as writer:
        for step in range(5):
            writer.add_scalar("loss", step / 2, step)
    events = EventAccumulator("board").Reload().Scalars("loss")
    return [event.value for event in events], len([*Path("board").iterdir()])


def case_what_a_thread_writes_is_warned_about():
    thread = threading.Thread(target=lambda: Path("threads.txt").write_text("each"))
    thread.start()
    return thread.join()


multiprocessing.set_start_method("fork")  # This script has no guard against being imported.
found = {}
for name, case in list(globals().items()):
    if name.startswith("case_"):
        torch.manual_seed(0)
        try:
            result = case()
        except BaseException:
            result = traceback.format_exc()
        found[name] = everyones(result)
print(json.dumps(found))
