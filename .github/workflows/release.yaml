# Builds wheels and images. A tag such as v0.2.0 also pushes the images to this repository's registry.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --out dist
          manylinux: "2_28"
          rust-toolchain: "1.95"
      - name: Run the wheel
        run: |
          pip install dist/*.whl
          forebay demo
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: dist/*.whl

  image:
    strategy:
      matrix:
        include:
          - { target: runtime, suffix: "" }
          - { target: python, suffix: -python }
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
      packages: write
    env:
      TARGET: ${{ matrix.target }}
      SUFFIX: ${{ matrix.suffix }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Build and run the image
        run: |
          docker build --file deploy/Dockerfile --target "$TARGET" --tag forebay .
          docker run --rm --read-only --tmpfs /tmp --cap-drop ALL forebay demo
      - name: Push it
        if: github.ref_type == 'tag'
        env:
          PASSWORD: ${{ secrets.GITHUB_TOKEN }}
        run: |
          version=${GITHUB_REF_NAME#v}
          test "$(docker run --rm forebay --version)" = "forebay $version"
          image=ghcr.io/${GITHUB_REPOSITORY,,}:$version$SUFFIX
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$PASSWORD"
          docker tag forebay "$image"
          docker push "$image"
