# The versions are those of the `lint` extra in pyproject.toml. Change both together.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --force-exclude
        language: python
        types_or: [python, pyi]
        require_serial: true
        # One list, so that the hooks share one environment. mypy reads the last three for types.
        additional_dependencies: &tools
          - clang-format~=21.1
          - import-linter>=2.3
          - mypy~=2.5.0
          - ruff~=0.17.8
          - click>=8.2
          - msgspec>=0.19
          - rich>=13
      - id: ruff-format
        name: ruff format
        entry: ruff format --check --force-exclude
        language: python
        types_or: [python, pyi, markdown]
        require_serial: true
        additional_dependencies: *tools
      - id: clang-format
        name: clang-format
        entry: clang-format --dry-run --Werror
        language: python
        types_or: [c, c++]
        additional_dependencies: *tools
      - id: mypy
        name: mypy
        entry: mypy
        language: python
        files: ^(src/|pyproject\.toml$)
        pass_filenames: false
        additional_dependencies: *tools
      - id: lint-imports
        name: lint-imports
        # pt2kit is not installed in the hook's environment, so the linter is pointed at src.
        entry: >-
          python -c "import sys; sys.path.insert(0, 'src');
          from importlinter.cli import lint_imports_command; lint_imports_command()"
        language: python
        files: ^(src/|pyproject\.toml$)
        pass_filenames: false
        additional_dependencies: *tools
