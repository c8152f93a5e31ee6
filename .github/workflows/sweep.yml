name: Sweep

on:
  schedule:
    - cron: "0 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sweep:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        task: [cpu, sweep]
    env:
      OPS_TILELANG_TEST_LEVEL: "2"
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # PyTorch without its CUDA libraries
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - if: matrix.task == 'sweep'
        run: | # where CI is set, a test that needs the CUDA toolkit fails without it
          python -m pip install --target "$RUNNER_TEMP/cuda" 'cuda-toolkit[nvcc,cccl,cudart]==13.0.*'
          echo "CUDA_HOME=$RUNNER_TEMP/cuda/nvidia/cu13" >>"$GITHUB_ENV"
      - run: scripts/run_ci.sh ${{ matrix.task }}
