name: NPU

# For a self-hosted runner with the label `ascend`, whose Python has torch_npu.
on:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  npu:
    runs-on: [self-hosted, ascend]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: python -m pip install --editable '.[test]'
      - run: scripts/run_ci.sh npu benchmark
