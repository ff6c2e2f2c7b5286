"""The `check` command, which tests an input in CI and writes nothing.

A finding is a problem that makes the command fail; a warning does not. Start with `command.py`,
which reads the input and runs each test. `soundness.py` has the tests that need no flag, and
`release.py` those for a split release. `required.py` is for --require, `comparison.py` for
--against, and `baseline.py` for --baseline. `folder.py` merges the reports on a folder of wheels.
"""
