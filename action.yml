name: wheelslim
description: Install wheelslim from this action's own checkout, and run it.

inputs:
  args:
    description: >-
      The arguments, such as "split dist/*.whl --max-size pypi". Quotes keep words together and
      wheelslim expands patterns, but no shell reads the text. Write paths with forward slashes.
    required: true
  working-directory:
    description: The folder to run in, where wheelslim looks for pyproject.toml.
    default: "."

outputs:
  source:
    description: The folder of wheelslim's checkout, from which pip can install it elsewhere.
    value: ${{ github.action_path }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
        update-environment: false # The job's own Python stays first on PATH.
    - shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        WHEELSLIM_PYTHON: ${{ steps.python.outputs.python-path }}
        WHEELSLIM_ARGS: ${{ inputs.args }}
      run: '"$WHEELSLIM_PYTHON" "$GITHUB_ACTION_PATH/action/run.py"'
