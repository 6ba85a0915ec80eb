"""An application's producers and workers, each a real process."""

import contextlib
import json
import subprocess
import sys

from tests.integrations.harness import WorkerCommand


class Deployment(contextlib.ExitStack):
    """Keywords set environment variables. An application skips ``instrument`` under IS_BARE."""

    def __init__(self, env, folder):
        super().__init__()
        self.env = env
        self.folder = folder

    def worker(self, command, **env):
        return self.enter_context(WorkerCommand(command.split(), self.env | env, self.folder))

    def producer(self, module, **env):
        """Return a function that evaluates an expression in the application's module."""
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.integrations.producer", module],
            env=self.env | env,
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.enter_context(process)
        self.callback(process.kill)

        def evaluate(expression):
            print(expression, file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, f"the producer ended at {expression}"
            return json.loads(answer)

        return evaluate
