# A tag such as v0.1.0 drafts a release with the .deb and the wheels.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  package:
    strategy:
      matrix:
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: runner.os == 'Linux'
        run: scripts/setup cuda
      - run: make package
      - name: The wheel installs, has the tag's version and answers
        run: |
          pip install dist/*.whl
          test "v$(ingle --version | cut -d ' ' -f 2)" = "$GITHUB_REF_NAME"
          ingle run "What is the capital of France?" --model HuggingFaceTB/SmolLM2-135M-Instruct \
            --temperature 0 --max-tokens 30 </dev/null | grep Paris
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: dist

  release:
    needs: package
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: |
          (cd dist && sha256sum -- *) >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes dist/* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
