"""Gives all ranks the lead's generators, which each may have seeded in another way."""

import pickle

import torch

from abreast._runtime.report import note, script_line
from abreast._transport import connect
from abreast._values.generators import set_states_of_process, states_of_process


def take_generators() -> None:
    states = states_of_process()
    said = connect().exchange(pickle.dumps((torch.initial_seed(), states)), "agreeing on seeds")
    seeds, everyones = zip(*map(pickle.loads, said), strict=True)
    if len(set(seeds)) > 1:
        note(
            f"the ranks take the lead's seed at {script_line()}; random data made before that line "
            "differs between them, so seed first, or put `abreast run` before the script"
        )
        torch.manual_seed(seeds[0])  # This reaches CUDA's generator, even before it exists.
    set_states_of_process(everyones[0])
