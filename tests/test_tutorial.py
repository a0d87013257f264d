"""The tutorial's script is edited and run as the page says, and prints what the page shows."""

import re
import runpy

from helpers import ROOT, flat
from test_docs import without_numbers

from gradtap._torch import READS_RAW

BLOCKS = re.findall(r"^```(py|diff|console)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.S | re.M)


def patched(script, diff):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
    assert script.count(old) == 1
    return script.replace(old, new)


def test_each_step_prints_what_is_shown(invoke, tmp_path, capfd):
    script, commands = tmp_path / "train.py", []
    for kind, text in BLOCKS:
        if kind != "console":
            script.write_text(text if kind == "py" else patched(script.read_text(), text))
            continue
        (_, program, *args), *shown = map(str.split, text.splitlines())
        commands.append(program)
        if program == "python":
            runpy.run_path(str(script))
            assert float(capfd.readouterr().out.split()[-1]) < 0.2
            continue
        printed = without_numbers(invoke(*args, status=None).err)
        for part in " ".join(word for line in shown for word in line).split("[…]"):
            assert without_numbers(part) in printed
    assert commands == ["gradtap"] * 3 + ["python"]
    assert not READS_RAW or "loss.target" in flat(next(tmp_path.glob("runs/a/*/*spike*.safetensors")).read_bytes())
