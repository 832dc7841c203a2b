name: Oldest and newest MLX

# Every day, so that each new release of MLX is tried before users meet it.
on:
  schedule:
    - cron: "41 4 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  upgrade:
    name: Test, upgrade MLX, and test again (${{ matrix.runner }})
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-latest, mlx: "mlx[cpu]" }
          - { runner: macos-latest, mlx: mlx }
    env:
      MLX: ${{ matrix.mlx }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install beside the oldest MLX that we accept
        id: install
        run: |
          make .venv/bin/python
          .venv/bin/python -m pip install --quiet torch "$MLX==$(.ci/oldest-mlx)"
          make .venv/group-test
      - run: make test
      - name: Upgrade to the newest, as a user would
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: |
          .venv/bin/python -m pip install --upgrade "$MLX"
          .venv/bin/mlx-lattice rebuild
          make test
