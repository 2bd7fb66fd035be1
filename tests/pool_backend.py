"""A backend whose builds are quick, and do what $POOL_PLAN says."""

import json
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

from fusewright.backends.cute import CuteBackend
from fusewright.ir.errors import FusewrightError


class CompilerError(Exception):
    pass


class Scripted(CuteBackend):
    """Each build leaves a note in $POOL_NOTES: which process ran it, and when."""

    builds_in_pool = True

    def preload(self, folder, cores):
        pass

    def fingerprint(self, target):
        return "scripted"

    def build(self, source, library, target):
        plan, start = os.environ.get("POOL_PLAN", ""), time.time()
        library.write_text("half")
        facts = {"pid": os.getpid(), "server": os.getppid(), "source": source.read_text()}
        facts |= {"torch": "torch" in sys.modules, "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}
        if plan == "hang":
            facts["compiler"] = subprocess.Popen(["sleep", "100"]).pid
        time.sleep(float(os.environ.get("POOL_SECONDS", "0")))
        with open(os.environ["POOL_NOTES"], "a") as notes:
            notes.write(json.dumps({**facts, "start": start, "end": time.time()}) + "\n")
        self.follow(plan)
        library.write_text(source.read_text().upper())

    def follow(self, plan):
        match plan:
            case "hang":
                time.sleep(100)
            case "die":
                os.write(2, b"last words")
                os.kill(os.getpid(), signal.SIGKILL)
            case "die with server":
                os.kill(os.getppid(), signal.SIGKILL)
                os._exit(1)
            case "exit":
                os._exit(3)
            case "refuse":
                raise FusewrightError("Install the compiler.")
            case "crash":
                raise CompilerError("bad operand")
            case "fill disk":
                Path("/dev/full").write_text("more")
            case "talk":
                print("a remark")
                warnings.warn("an old name", DeprecationWarning, stacklevel=1)
