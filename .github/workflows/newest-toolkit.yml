# Fails when a new CUDA toolkit on PyPI writes something that wheelslim does not understand.
# .ci/run makes the same checks with the versions in .ci/toolkit.txt.
name: Newest CUDA toolkit

on:
  schedule:
    - cron: "23 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  toolkit:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install ".[test]"
      - run: python -m pytest -m tools tests/tools/test_toolkit.py
        env:
          WHEELSLIM_TOOLKIT: newest
