name: Slow tests

on:
  schedule:
    - cron: "23 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  slow:
    name: Run the slow tests
    # Two of these tests take about 9 GB each, so they run one at a time.
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Build, with the peers that some tests compare with
        run: |
          make install
          .venv/bin/python -m pip install --quiet --group test --group bench
      - run: .venv/bin/pytest -m slow -rs --durations=0
