"""Only multiprocessing's fork server imports this, and then outlives a signal to the whole job.

Loader processes end with the server that forked them, and a script needs them until it has saved.
"""

import os
import signal
from functools import partial

for number in (signal.SIGTERM, signal.SIGUSR1):
    before = signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=partial(signal.signal, number, before))
