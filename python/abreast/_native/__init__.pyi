from . import board as board
from . import check as check
from . import cli as cli
from . import cluster as cluster
from . import comm as comm
from . import fingerprint as fingerprint
from . import norm as norm
from . import owners as owners
from . import planner as planner
from . import record as record
from . import steady as steady
from . import steps as steps
from . import store as store
from . import tracker as tracker

__version__: str
