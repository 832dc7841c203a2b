name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  wheels:
    name: Build wheels
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install cibuildwheel==4.4.0
      - run: python -m cibuildwheel --output-dir wheelhouse
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-macos-arm64
          path: wheelhouse/*.whl
          if-no-files-found: error

  tests:
    name: Test on Apple silicon (${{ matrix.runner }})
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: macos-15, python: "3.11" }
          - { runner: macos-latest, python: "3.13" }
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Build, and run the tests
        run: make test
      # Validation makes the widest tiles narrower, so the step above is the one that runs them.
      - name: Test the shaders under Metal's validation
        if: ${{ !cancelled() }}
        run: make test ARGS="tests/backend/metal"
        env:
          MTL_SHADER_VALIDATION: "1"
      - name: Check every shader against the reference
        if: ${{ !cancelled() }}
        run: .venv/bin/mlx-lattice doctor
        env:
          MLX_LATTICE_BACKEND: metal
          MTL_SHADER_VALIDATION: "1"

  shaders:
    name: Compile every shader variant (${{ matrix.runner }})
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: macos-15, options: "" }
          - { runner: macos-26, options: --require-tensor-ops }
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Get Apple's compiler, which Xcode 26 leaves out
        run: xcrun --sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
      - run: make install
      - run: .venv/bin/python -m metal.variants build/shaders --compile ${{ matrix.options }}
