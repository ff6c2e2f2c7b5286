name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

# Repository variables: the README says what each one holds.
env:
  WHEELSLIM_SOURCE: ${{ vars.WHEELSLIM_SOURCE }}
  CUDA_IMAGE: ${{ vars.CUDA_IMAGE }}
  MANYLINUX_IMAGE: ${{ vars.MANYLINUX_IMAGE }}

jobs:
  wheels:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install cibuildwheel "$WHEELSLIM_SOURCE"
      - run: docker build --build-arg CUDA_IMAGE --build-arg MANYLINUX_IMAGE -t saxpy-builder .
      - name: Build once, for every GPU
        run: cibuildwheel --output-dir wheelhouse
      # The repair command must leave exactly one wheel, so splitting comes afterwards.
      - name: Split by GPU
        run: wheelslim split wheelhouse/*.whl -w variants
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: |
            wheelhouse/
            variants/
