# Copy to .github/workflows/parity.yml. It expects a copy of polu-export in vendor/polu-export,
# your checkpoint in model.pt, its package in model_export/, the package that you serve now in
# released/, and labelled pictures in photos/.
name: parity
on: [push, pull_request]
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
        with:
          lfs: true
          submodules: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install -c vendor/polu-export/constraints.txt ./vendor/polu-export
      - run: polu-export check model_export --against model.pt --junit parity.xml --html parity.html
      - run: polu-export eval model_export --against released --data photos --junit release.xml --html release.html
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: parity
          path: |
            parity.*
            release.*
