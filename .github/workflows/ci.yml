# This workflow has not yet run on GitHub. It passes actionlint.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

jobs:
  lint:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install -e ".[lint,docs]"
      - run: ruff check .
      - run: ruff format --check .
      - run: git ls-files -z '*.c' '*.h' '*.cpp' '*.hpp' | xargs -0 clang-format --dry-run --Werror
      - run: mypy
      - run: lint-imports
      - run: mkdocs build --strict

  test:
    if: github.event_name != 'schedule'
    name: ${{ matrix.os }}, torch ${{ matrix.torch }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        torch: ["2.9.1", "2.16.0"]
        include:
          - { torch: "2.9.1", python: "3.10" }
          - { torch: "2.16.0", python: "3.13" }
          - { os: ubuntu-latest, torch: "2.10.0", python: "3.11" }
          - { os: ubuntu-latest, torch: "2.11.0", python: "3.11" }
          - { os: ubuntu-latest, torch: "2.12.1", python: "3.11" }
          - { os: ubuntu-latest, torch: "2.13.0", python: "3.11" }
          - { os: ubuntu-latest, torch: "2.14.1", python: "3.12" }
          - { os: ubuntu-latest, torch: "2.15.0", python: "3.12" }
    steps:
      - name: Keep line endings as they are committed
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install Graphviz, without which the tests of DOT output are skipped
        if: runner.os == 'Linux'
        run: sudo apt-get update -qq && sudo apt-get install -y -qq graphviz
      # The Linux build of torch brings gigabytes of CUDA libraries, too many to keep twice.
      - run: python -m pip install --no-cache-dir "torch==${{ matrix.torch }}" -e ".[test]"
      - run: python -m pytest -n auto

  # It shows a renamed private name, or a module() that has changed, before a release does.
  nightly:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install --pre torch --index-url https://download.pytorch.org/whl/nightly/cpu
      - run: python -m pip install -e ".[test]"
      - run: python -m pytest -n auto
