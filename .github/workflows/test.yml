name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  OMP_NUM_THREADS: "1"

jobs:
  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint

  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11", torch: "torch==2.6.0" }
          - { os: ubuntu-latest, python: "3.11", torch: "torch==2.13.0" }
          - { os: ubuntu-latest, python: "3.12", torch: "torch==2.13.0" }
          - { os: ubuntu-latest, python: "3.13", torch: "torch==2.13.0" }
          - { os: ubuntu-latest, python: "3.14", torch: "torch" }
          - { os: macos-latest, python: "3.13", torch: "torch" }
          - { os: windows-latest, python: "3.13", torch: "torch" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install "${{ matrix.torch }}"
      - run: python -m pip install -e ".[test]"
      - run: python -m whynan demo
      - run: python -m pytest -q -n auto --dist worksteal -m "not slow"
