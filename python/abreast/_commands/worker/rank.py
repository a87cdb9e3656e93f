"""What `abreast run` becomes under another launcher: one rank, seeded before its script starts."""

import os
import sys

from abreast import _cluster, _transport, _unedited
from abreast._commands.worker import run_to_end, seeds
from abreast._commands.worker.program import Program
from abreast._errors import WorkerLost
from abreast._runtime import own_card
from abreast._runtime.place import workers
from abreast._runtime.report import note


def main() -> int:
    program = Program.from_words(sys.argv[1:])
    program.take_over_paths()
    book = _unedited.prepare(workers())
    own_card.keep_own_card()
    _cluster.settle_in()
    proposed = os.environ["ABREAST_SEED"].encode()
    seed = int(_transport.connect().exchange(proposed, "agreeing on the seed")[0])
    note(f"seed {seed}")
    seeds.sow(seed)
    _unedited.start(book)
    try:
        run_to_end(program, os.getpid())
    except WorkerLost:
        if checkpoints := sys.modules.get("abreast._resume"):
            checkpoints.rescue()
        raise
    return 0
