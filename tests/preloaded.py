"""Runs a module as a script, with what takes seconds to import named where `abreast run` looks.

It then imports those once, and not once a worker. Usage: preloaded.py MODULE [ARGS]
"""

import runpy
import sys

import torch.optim  # noqa: F401
import torchvision  # noqa: F401

runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
