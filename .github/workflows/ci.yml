name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm # .ci/run installs Debian's packages.
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

  readme:
    name: README on ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install ".[test]"
      - run: wheelslim repair fixtures/demo-*.whl
      - run: python -m pytest -n auto

  action:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: ./
        with:
          args: repair fixtures/demo-*.whl
