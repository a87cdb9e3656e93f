"""Everything that abreast patches, by purpose. docs/patches.md is made from this list."""

from abreast._compat.patches import Purpose

_SPLIT = Purpose(
    "Once a model is split",
    "Backward, custom Functions, checkpoints, hooks, `.data` and TorchScript don't pass through "
    "`__torch_function__`, and must see whole tensors.",
)
ENGINE = _SPLIT("torch.autograd", "_engine_run_backward", "t_outputs ...")
FUNCTION_APPLY = _SPLIT("torch.autograd:Function", "apply")
FUNCTION_CONTEXT = _SPLIT("torch.autograd.function:BackwardCFunction", "__init__")
CHECKPOINT = _SPLIT("torch.utils.checkpoint:_CheckpointFrame", "__init__", "self recompute_fn ...")
CHECKPOINT_SAVE = _SPLIT("torch.utils.checkpoint:_CheckpointFrame", "save_inputs", if_there=True)
CHECKPOINT_LOAD = _SPLIT("torch.utils.checkpoint:_CheckpointFrame", "get_inputs", if_there=True)
REGISTER_HOOK = _SPLIT("torch:Tensor", "register_hook", "self hook")
RETAIN_GRAD = _SPLIT("torch:Tensor", "retain_grad")
DATA = _SPLIT("torch:Tensor", "data")
SCRIPT_CALLS = [_SPLIT(f"torch._C:Script{kind}", "__call__") for kind in ("Function", "Method")]
RECURRENT_STATE = _SPLIT("torch.nn:RNNBase", "__getstate__")

_HANDED_OVER = Purpose(
    "Once a model is split",
    "A large result is joined before another thread or process gets it.",
)
STARTS = [
    _HANDED_OVER("threading:Thread", "start"),
    _HANDED_OVER("multiprocessing.process:BaseProcess", "start"),
]
HANDOFFS = [
    _HANDED_OVER("concurrent.futures.thread:ThreadPoolExecutor", "submit"),
    _HANDED_OVER("concurrent.futures.process:ProcessPoolExecutor", "submit"),
    _HANDED_OVER(
        "multiprocessing.pool:Pool",
        "apply_async map map_async starmap starmap_async imap imap_unordered",
    ),
    _HANDED_OVER("queue:Queue", "put"),
    _HANDED_OVER("multiprocessing.queues:Queue", "put"),
]

_COMPILED = Purpose(
    "Once a model is split and dynamo is imported",
    "A graph is rewritten for this worker's rows before its backend gets it. Inductor also gets a "
    "lowering that draws only those rows. On an unknown torch, compiled code runs whole.",
)
BACKEND_CALL = _COMPILED(
    "torch._dynamo.output_graph:OutputGraph", "call_user_compiler", "self gm example_inputs"
)
GRAPH_INPUT = _COMPILED("torch._dynamo.variables.builder:VariableBuilder", "_wrap", "self value")
COMPILING = _COMPILED("torch._dynamo:callback_handler", "install_callbacks", "trigger compile_id")

_OPTIMIZED = Purpose(
    "On several workers",
    "An optimizer's state is held once. The `step` of a class that is divided also gets another "
    "update between its hooks, and clipping learns of one more type of tensor.",
)
OPTIMIZER_LOAD = _OPTIMIZED("torch.optim:Optimizer", "load_state_dict", "self state_dict")

_RUN = Purpose(
    "Under `abreast run`; the first three under other launchers too",
    "A file is saved once, `DataParallel` is served by the workers, time is recorded, and all "
    "workers get the same typed input and entropy. `os.environ` also ignores a choice of GPUs.",
)
SAVE = _RUN("torch.serialization", "save", "obj f ...", also="torch:save")
DATA_PARALLEL = _RUN(
    "torch.nn:DataParallel", "__init__", "self module device_ids output_device dim ..."
)
DATA_PARALLEL_CALL = _RUN(
    "torch.nn.parallel", "data_parallel", "module inputs device_ids output_device dim ..."
)
DEVICE_COUNT = _RUN("torch.cuda", "device_count")
NEXT_BATCH = _RUN("torch.utils.data.dataloader:_BaseDataLoaderIter", "__next__")
NUMPY_ENTROPY = _RUN("numpy.random.bit_generator", "randbits")
INPUT = _RUN("builtins", "input")

_FOUND = Purpose(
    "Under `abreast run` on several workers, unless `--explicit`",
    "Models and loaders are found, unless the script starts a process group of its own.",
)
MODULE_CALL_HOOK = _FOUND("torch.nn:Module", "_compiled_call_impl")
LOADER_PASS = _FOUND("torch.utils.data:DataLoader", "__iter__")
PROCESS_GROUP = _FOUND(
    "torch.distributed",
    "init_process_group",
    also="torch.distributed.distributed_c10d:init_process_group",
    if_there=True,
)

_ACTED = Purpose(
    _FOUND.when,
    "Files and commands happen once. `tempfile`, and `pathlib` before Python 3.11, are made to "
    "call these in place of the functions that they have kept.",
)
OPEN = _ACTED("io", "open", also="builtins:open bz2:_builtin_open tarfile:bltn_open")
OPEN_DESCRIPTOR, CLOSE_DESCRIPTOR, STAT = (_ACTED("os", name) for name in ("open", "close", "stat"))
PATHS = [
    _ACTED(
        "os",
        "mkdir makedirs rmdir removedirs remove unlink rename renames replace link symlink mkfifo "
        "truncate chmod chown utime",
    ),
    _ACTED("shutil", "copy copy2 copyfile copytree move rmtree make_archive unpack_archive"),
]
FILE_LOCKS = _ACTED("fcntl", "flock lockf")
COMMANDS = [_ACTED("os", "system"), _ACTED("subprocess", "run call")]
CHILD_START = _ACTED("subprocess:Popen", "__init__", "self args ...")
CHILD_CALLS = _ACTED("subprocess:Popen", "poll wait communicate send_signal")

_LEARNT = Purpose(_FOUND.when, "The clock, the process id and entropy read as they do on the lead.")
CLOCKS = _LEARNT(
    "time",
    "time monotonic perf_counter process_time time_ns monotonic_ns perf_counter_ns process_time_ns",
)
TIME_OF_SECONDS = _LEARNT("time", "localtime gmtime ctime")
ASCTIME, STRFTIME = _LEARNT("time", "asctime"), _LEARNT("time", "strftime")
NOW, UTCNOW = _LEARNT("datetime:datetime", "now"), _LEARNT("datetime:datetime", "utcnow")
TODAY = _LEARNT("datetime:date", "today")
GETPID, KILL = _LEARNT("os", "getpid"), _LEARNT("os", "kill")
OF_THE_LEAD = [
    _LEARNT("os", "urandom", also="random:_urandom"),
    _LEARNT("os", "get_terminal_size"),
    _LEARNT("uuid", "uuid1"),
    _LEARNT("tempfile:_RandomNameSequence", "__next__"),
]

_ADAPTED = Purpose(
    _FOUND.when + "; W&B always",
    "Libraries that write from native code, from a thread or to a service do so once, and trainers "
    "see one process. An installed version that is unknown is left alone, with a warning.",
    is_optional=True,
)
WRITERS = [
    _ADAPTED("safetensors", "serialize_file"),
    _ADAPTED("cv2", "imwrite"),
    _ADAPTED("pyarrow.parquet", "write_table"),
    _ADAPTED("urllib.request", "urlretrieve"),
    _ADAPTED("torch.hub", "download_url_to_file"),
    _ADAPTED("torch.jit", "save", if_there=True),
]
SQLITE = _ADAPTED("sqlite3", "connect", also="sqlite3.dbapi2:connect")
H5PY_OPEN = _ADAPTED("h5py:File", "__init__", "self name mode ...")
H5PY_CLOSE = _ADAPTED("h5py:File", "close")
_EVENT_WRITERS = [
    f"{package}.event_file_writer:EventFileWriter"
    for package in ("tensorboard.summary.writer", "tensorboardX")
]
EVENTS_START = [_ADAPTED(writer, "__init__", "self logdir ...") for writer in _EVENT_WRITERS]
EVENTS_FINISH = [_ADAPTED(writer, "flush close") for writer in _EVENT_WRITERS]
MLFLOW = _ADAPTED("mlflow.tracking._tracking_service.client:TrackingServiceClient", "*")
WANDB = _ADAPTED("wandb", "init")
LOG_ROTATIONS = [
    _ADAPTED(f"logging.handlers:{kind}FileHandler", "shouldRollover", "self record")
    for kind in ("Rotating", "TimedRotating")
]
LOG_REOPEN = _ADAPTED("logging.handlers:WatchedFileHandler", "reopenIfNeeded")
FILELOCK = _ADAPTED("filelock:BaseFileLock", "acquire release")
ACCELERATE = _ADAPTED("accelerate.state:PartialState", "__init__")

_RESUMED = Purpose(
    "With `abreast.resume`",
    "A loader's processes report their generators with each batch. The class of a loader that is "
    "named also gets an `__iter__`, and an `enumerate` of it has its count moved.",
)
FETCHER = _RESUMED(
    "torch.utils.data.dataloader:_DatasetKind",
    "create_fetcher",
    "kind dataset auto_collation collate_fn drop_last",
)

_KERNEL = Purpose("In a notebook's kernel", "A prompt and an interrupt reach all workers.")
PASSWORD, SLEEP = _KERNEL("getpass", "getpass"), _KERNEL("time", "sleep")

_CHECKED = Purpose("Under `abreast check`", "Calls and backwards are written down.")
MODULE_CALL = _CHECKED("torch.nn:Module", "__call__")
BACKWARD = _CHECKED("torch.autograd", "backward", "tensors ...")

PURPOSES = [value for value in [*globals().values()] if isinstance(value, Purpose)]
