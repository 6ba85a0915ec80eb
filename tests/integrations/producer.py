"""Imports an application, and answers each line of input with its value there, in JSON."""

import asyncio
import importlib
import inspect
import json
import sys

if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    application, loop = importlib.import_module(sys.argv[1]), asyncio.new_event_loop()
    for line in sys.stdin:
        value = eval(line, vars(application))
        value = loop.run_until_complete(value) if inspect.isawaitable(value) else value
        print(json.dumps(value, default=str), file=answers, flush=True)
