"""Installs gradtap from a wheel and from a git URL, outside the checkout, and runs the demo and its page."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH = next(line for line in (ROOT / "requirements/base.txt").read_text().splitlines() if line.startswith("torch=="))
CHECK = """
import importlib.metadata, pathlib, sys, gradtap
package = pathlib.Path(gradtap.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists(), package
assert importlib.metadata.version("torch").startswith(sys.argv[1]), "the user's torch was replaced"
from gradtap._measure.moments import kernel
assert str(kernel is not None) == sys.argv[2], f"the kernel is {kernel}"
page = pathlib.Path("gradtap-demo.html").read_text("utf-8")
assert "blocks.1" in page and "function curveChart" in page and "@observablehq/plot" in page
"""


def check(label, source, folder, compiler="cc"):
    folder.mkdir()
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    scripts = folder / "env/bin"
    for requirement in (TORCH, source):
        subprocess.run([scripts / "pip", "install", "-q", requirement], env=os.environ | {"CC": compiler}, check=True)
    shown = subprocess.check_output([scripts / "gradtap", "demo"], cwd=folder, text=True)
    if "error: loss" not in shown:
        sys.exit(f"From {label}, the demo did not find its planted fault:\n{shown}")
    expected = [TORCH.partition("==")[2], str(bool(shutil.which(compiler)))]
    subprocess.run([scripts / "python", "-c", CHECK, *expected], cwd=folder, check=True)
    print(f"From {label}: the demo ran, and wrote its page.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", temporary, ROOT], check=True)
        (wheel,) = Path(temporary).glob("*.whl")
        check("a wheel", wheel, Path(temporary, "wheel"))
        check("a git URL", f"git+{ROOT.as_uri()}", Path(temporary, "git"))
        check("a clone, with no C compiler", ROOT, Path(temporary, "clone"), "no-such-compiler")
