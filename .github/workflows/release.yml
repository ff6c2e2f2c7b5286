# Builds the sdist and the wheel of a tag, and keeps them as an artifact. It publishes nothing.
name: Release build

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install build twine
      - run: python -m build
      - run: twine check --strict dist/*
      - name: Try the built wheel
        run: |
          pip install dist/*.whl
          wheelslim split fixtures/demo-*.whl -w "$RUNNER_TEMP/release"
      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: test -f "dist/wheelslim-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
