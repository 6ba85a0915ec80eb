"""A fork while another thread imports leaves the child with half a module, for good."""

from tests.support.programs import run_program


def test_the_sender_imports_nothing(worker_env):
    source = """
import sys, histostore
before = set(sys.modules)
histostore.record("job", 1.0)
assert histostore.flush(60)
print(sorted(set(sys.modules) - before))
"""
    assert run_program(source, worker_env).stdout.strip() == "[]"
