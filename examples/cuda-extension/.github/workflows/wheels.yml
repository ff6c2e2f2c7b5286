# Replace OWNER/wheelslim with the GitHub repository that holds wheelslim.
name: Wheels

on:
  push:
    branches: [main] # these wheels are the baseline of pull requests
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

# Repository variables: the README says what each one holds.
env:
  CUDA_IMAGE: ${{ vars.CUDA_IMAGE }}
  MANYLINUX_IMAGE: ${{ vars.MANYLINUX_IMAGE }}

jobs:
  wheels:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - id: wheelslim
        uses: OWNER/wheelslim@v0.2.0
        with:
          args: --version
      - run: docker build --build-arg CUDA_IMAGE --build-arg MANYLINUX_IMAGE -t saxpy-builder .
      - name: Build once, for every GPU
        run: pipx run cibuildwheel --output-dir wheelhouse
        env:
          # The action's checkout. cibuildwheel's container sees the runner's files under /host.
          WHEELSLIM_SOURCE: /host${{ steps.wheelslim.outputs.source }}
      # cibuildwheel overwrites its own step's summary, so the report needs another step.
      - uses: OWNER/wheelslim@v0.2.0
        with:
          args: check wheelhouse
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: wheelhouse/

  compare:
    if: github.event_name == 'pull_request'
    needs: wheels
    runs-on: ubuntu-latest
    permissions:
      actions: read
      contents: read
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: wheels
          path: wheelhouse
      - name: Fetch the last wheels of the base branch
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          id=$(gh run list --workflow wheels.yml --branch "$GITHUB_BASE_REF" --event push \
            --status success --limit 1 --json databaseId --jq '.[0].databaseId // empty')
          gh run download "${id:?the base branch has no wheels yet}" --name wheels --dir baseline
      - uses: OWNER/wheelslim@v0.2.0
        with:
          args: diff baseline wheelhouse --markdown
      # pyproject.toml has the GPUs that are required, and the growth that is allowed.
      - uses: OWNER/wheelslim@v0.2.0
        with:
          args: check wheelhouse --baseline baseline

  split:
    if: github.ref_type == 'tag'
    needs: wheels
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: wheels
          path: wheelhouse
      - uses: OWNER/wheelslim@v0.2.0
        with:
          args: split wheelhouse/*.whl --max-size pypi -w hosts
      - uses: OWNER/wheelslim@v0.2.0
        with:
          args: check hosts --max-size pypi
      - name: Sort the files by the job that uploads them
        run: |
          mkdir addons empty-addons
          mv hosts/saxpy_device*-none-any.whl empty-addons/
          mv hosts/saxpy_device*.whl addons/
      - run: pipx run build --sdist --outdir hosts
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: |
            addons/
            empty-addons/
            hosts/

  # The publishing action can be used only once in a job, so each upload has its own.
  publish-addons:
    needs: split
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: release
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: addons/

  # These are for platforms without GPU code. Uploaded first, they would be chosen everywhere.
  publish-empty-addons:
    needs: publish-addons
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: release
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: empty-addons/

  # A host cannot be installed until the add-ons that it requires are there, and are yours.
  publish-hosts:
    needs: publish-empty-addons
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: release
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: hosts/
