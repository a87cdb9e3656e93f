"""Notebooks: a Jupyter kernel that is all the workers of a run, and `abreast run NAME.ipynb`."""

from importlib.util import find_spec

from abreast._errors import AbreastError

if find_spec("ipykernel") is None:
    raise AbreastError(
        "notebooks need ipykernel, which this Python does not have\nhint: pip install ipykernel"
    )
