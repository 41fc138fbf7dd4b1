name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          # 3.13 for Colab's versions, 3.15 for the wheel, 3.14 for the rest. The last is the default.
          python-version: |
            3.13
            3.15
            3.14
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            .ci/colab.txt
      - run: sh .ci/run
