"""Install a program from conda-forge, with no need for conda: conda_forge.py SPEC FOLDER."""

import os
import sys
from pathlib import Path

from manyways.testing._fetch import install

if __name__ == "__main__":
    spec, folder = sys.argv[1:]
    status = 0
    try:
        install(spec, Path(folder).absolute(), show_progress=False)
    except Exception as error:  # rattler's errors have no common base
        message = f"Cannot get {spec} from conda-forge: {error}\nPut it on the PATH yourself."
        print(message, file=sys.stderr, flush=True)
        status = 1
    # One of rattler's threads may still be in Python, and aborts if the interpreter shuts down.
    os._exit(status)
