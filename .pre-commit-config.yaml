# The hooks run nox's sessions, so that the tools and their versions are declared only once.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff
        entry: nox --reuse-venv=yes --session lint
        language: python
        additional_dependencies: [nox]
        types_or: [python, toml]
        pass_filenames: false
      - id: static
        name: mypy and import-linter
        entry: nox --reuse-venv=yes --session static
        language: python
        additional_dependencies: [nox]
        files: ^(src/|pyproject\.toml$)
        pass_filenames: false
