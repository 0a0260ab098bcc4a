"""Run the notebooks and store their output. With --check, run them small and store nothing."""

import argparse
import os
from pathlib import Path

import nbformat
from nbclient import NotebookClient

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="by default all")
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    if options.check:
        os.environ["PGJAX_SMALL"] = "1"
    for path in options.paths or sorted(Path(__file__).parent.glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        NotebookClient(notebook, timeout=600, record_timing=False).execute()
        if not options.check:
            nbformat.write(notebook, path)
        print("ran", path.name, flush=True)
