"""`abreast kernel`: tells Jupyter how to start the kernel."""

import json
import sys
import tempfile
from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager


def main() -> int:
    name, *flags = sys.argv[1:]
    run = [sys.executable, "-m", "abreast", "run", *flags]
    spec = {
        "argv": [*run, "-m", "abreast._commands.notebook.kernel", "-f", "{connection_file}"],
        "display_name": " ".join(["Python on abreast", *flags]),
        "language": "python",
        # A signal would stop each worker at another line.
        "interrupt_mode": "message",
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.json").write_text(json.dumps(spec, indent=1))
        try:
            where = KernelSpecManager().install_kernel_spec(folder, name, user=True)
        except (OSError, ValueError) as error:
            print(f"error: cannot install the kernel\n  cause: {error}", file=sys.stderr)
            return 1
    print(f"abreast: choose the kernel {spec['display_name']!r} in Jupyter; it is in {where}")
    return 0
