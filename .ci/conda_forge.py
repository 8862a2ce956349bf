"""Install a program from conda-forge, with no need for conda: conda_forge.py SPEC FOLDER."""

import asyncio
import os
import sys

import rattler


async def install(spec, folder):
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=machine)
    await rattler.install(records, folder, show_progress=False)


if __name__ == "__main__":
    spec, folder = sys.argv[1:]
    status = 0
    try:
        asyncio.run(install(spec, os.path.abspath(folder)))
    except Exception as error:  # rattler's errors have no common base
        message = f"Cannot get {spec} from conda-forge: {error}\nPut it on the PATH yourself."
        print(message, file=sys.stderr, flush=True)
        status = 1
    # One of rattler's threads may still be in Python, and aborts if the interpreter shuts down.
    os._exit(status)
