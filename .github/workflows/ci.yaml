name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {name: lab, command: bash .ci/run}
          - {name: kind, command: make e2e-kind}
          - {name: addon, command: make test-addon}
          - {name: rootless, command: make test-rootless}
          - {name: upgrade, command: make test-upgrade}
    steps:
      - uses: actions/checkout@v4
        # The upgrade test builds the released commit.
        with: {fetch-depth: 0}
      - uses: actions/setup-go@v5
        with: {go-version: stable, cache: false}
      - name: Install Rust
        run: |
          rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt
          rustup default 1.95
      - name: Test
        # The lab needs root, and the runner's toolchains are in its user's home.
        run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" ${{ matrix.command }}
      - name: Collect the logs
        if: failure()
        run: sudo find /var/cache/hostlane-lab -path '*/log/*' -type f -print0 | sudo tar --null -T - -czf logs.tar.gz
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: logs-${{ matrix.name }}
          path: logs.tar.gz

  # Every run builds the image. main publishes it as `edge`; a tag vX.Y.Z publishes it and the chart as X.Y.Z.
  image:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4
      - name: Name the image
        run: |
          version=edge
          if [[ $GITHUB_REF_TYPE == tag ]]; then version=${GITHUB_REF_NAME#v}; fi
          {
            echo "REPOSITORY=ghcr.io/${GITHUB_REPOSITORY,,}"
            echo "VERSION=$version"
          } >>"$GITHUB_ENV"
      - name: Build the image
        run: make image IMAGE="$REPOSITORY:$VERSION"
      - name: Publish the image
        if: github.event_name == 'push'
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker push "$REPOSITORY:$VERSION"
      - name: Publish the chart
        if: github.ref_type == 'tag'
        run: |
          scripts/setup helm
          sed -i "s|^  repository: .*|  repository: $REPOSITORY|" deploy/helm/hostlane/values.yaml
          scripts/with-tools helm package deploy/helm/hostlane --version "$VERSION" --app-version "$VERSION"
          scripts/with-tools helm push "hostlane-$VERSION.tgz" "oci://${REPOSITORY%/*}/charts"
