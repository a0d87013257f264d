"""Runs the tests on other versions of torch and Python, each in an environment under .venv-matrix (some GB each).

python tools/matrix.py [PYTHON:TORCH ...]      as in 3.10:2.9.1, or 3.14:newest
"""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CELLS = ["3.10:2.9.1", "3.11:2.13.0", "3.11:2.14.1", "3.14:newest"]
# The page's tests, and those against other libraries, don't depend on these versions, and skip without them.
PACKAGES = ["pytest", "pytest-xdist", "hypothesis", "transformers<=5.27.1", "setuptools"]


def environment(version, folder):
    """The environment's Python. One that is not installed comes from conda-forge, or from uv."""
    if (folder / "bin/python").exists():
        return folder / "bin/python"
    pyenv = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"))
    for python in filter(None, [*pyenv, shutil.which(f"python{version}")]):
        if not subprocess.run([python, "-m", "venv", folder], capture_output=True).returncode:
            return folder / "bin/python"
    if shutil.which("micromamba"):
        subprocess.run(["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", f"python={version}", "pip"])
    elif shutil.which("uv"):
        subprocess.run(["uv", "venv", "--seed", "--python", version, folder])
    if not (folder / "bin/python").exists():
        sys.exit(f"Python {version} was not found. Install it, or micromamba or uv, which can fetch it.")
    return folder / "bin/python"


def run(cell):
    version, torch = cell.split(":")
    python = environment(version, ROOT / ".venv-matrix" / f"{version}-{torch}")
    wanted = ["--upgrade", "torch"] if torch == "newest" else [f"torch=={torch}"]
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-cache-dir", *wanted, *PACKAGES, "-e", ROOT], check=True)
    ask = "import platform, torch; print(f'Python {platform.python_version()}, torch {torch.__version__}')"
    label = subprocess.check_output([python, "-c", ask], text=True).strip()
    tests = [python, "-m", "pytest", "-q", "-n2", "--dist=loadgroup", "--ignore=tests/page"]
    done = subprocess.run(tests, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(done.stdout if done.returncode else "", f"{label}: {done.stdout.splitlines()[-1]}", sep="", flush=True)
    return done.returncode


if __name__ == "__main__":
    sys.exit(max([run(cell) for cell in sys.argv[1:] or CELLS]))
