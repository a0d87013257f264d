"""Runs a script or a module as `python` would."""

import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import types
import zipfile
from pathlib import Path

from gradtap._calls.loop import OneLoop
from gradtap._errors import GradtapError

_OWN_FILES = (__file__, runpy.__file__, "<frozen runpy>")
TWO_LOOPS = "two threads ran backward passes, and the command follows one loop. Open a watch for each model"


class Script:
    def __init__(self, target: str, args: tuple[str, ...], *, is_module: bool) -> None:
        self.exited = False  # by `sys.exit`, not by an exception
        self.error: BaseException | None = None  # that ended it
        self.loop = OneLoop()
        self._target = target
        self._is_module = is_module
        self._is_file = not is_module and not os.path.isdir(target) and not zipfile.is_zipfile(target)
        sys.argv = [target, *args]
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = os.path.dirname(os.path.realpath(target)) if self._is_file else os.getcwd()
        if is_module:
            if not target or target.startswith(".") or importlib.util.find_spec(target.partition(".")[0]) is None:
                raise GradtapError(f"There is no module named {target!r}.")
        elif self._is_file:
            try:
                with open(target, "rb") as file:
                    self._source = file.read()
            except OSError as error:
                raise GradtapError(f"Can't open the script {target}: {error.strerror}.") from None

    def run(self) -> object:
        """The exit status, as `sys.exit` takes it. An exception is printed as Python prints it."""
        try:
            with self.loop:
                self._execute_script()
        except SystemExit as stop:
            self.exited = True
            return stop.code
        except BaseException as error:
            self.error, traceback = error, error.__traceback__
            while traceback is not None and traceback.tb_frame.f_code.co_filename in _OWN_FILES:
                traceback = traceback.tb_next
            sys.excepthook(type(error), error.with_traceback(traceback), traceback)
            return 130 if isinstance(error, KeyboardInterrupt) else 1
        return 0

    def _execute_script(self) -> None:  # `source.is_launcher` knows this name
        if self._is_module:
            runpy.run_module(self._target, run_name="__main__", alter_sys=True)
        elif not self._is_file:
            runpy.run_path(self._target, run_name="__main__")
        else:
            # Not `run_path`: that puts the old `__main__` back while the script's threads and exit handlers still run.
            path = os.path.abspath(self._target)
            main = types.ModuleType("__main__")
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __builtins__=builtins, __loader__=loader, __cached__=None)
            self._own_main, sys.modules["__main__"] = sys.modules["__main__"], main
            exec(compile(self._source, path, "exec", dont_inherit=True), vars(main))


def rank() -> str:
    """As the launcher set it. It is known before the script has joined its job, and after it has left."""
    return os.environ.get("RANK", "0")


def own_path(path: Path) -> Path:
    """Ranks other than 0 add their number to a file's name."""
    return path if rank() == "0" else path.with_name(f"{path.stem}.rank{rank()}{path.suffix}")
