# The hooks run the linters of the active environment, so their versions are pinned in one place:
# the "lint" group of pyproject.toml.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(src/|pyproject\.toml$)
        pass_filenames: false
      - id: lint-imports
        name: import layers
        entry: lint-imports
        language: system
        files: ^(src/|pyproject\.toml$)
        pass_filenames: false
