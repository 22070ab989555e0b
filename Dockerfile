ARG GO_IMAGE=docker.io/library/golang:1.25-bookworm
ARG RUST_IMAGE=docker.io/library/rust:1.95-bookworm

# The CNI project's loopback and portmap, for nodes that lack them.
FROM --platform=$BUILDPLATFORM $GO_IMAGE AS plugins
ARG TARGETARCH
COPY scripts scripts
RUN HOSTLANE_CACHE=/tools scripts/setup plugins

FROM --platform=$BUILDPLATFORM $RUST_IMAGE AS build
ARG TARGETARCH
ENV HOSTLANE_CACHE=/tools
WORKDIR /src
COPY scripts scripts
RUN scripts/setup build
COPY --from=plugins /tools/bin /tools/bin
COPY . .
RUN --mount=type=cache,target=/src/target make payload && deploy/image/layout /image

# Only hostlane's programs and the libraries that they load.
FROM scratch
COPY --from=build /image /
ENV PATH=/usr/bin
LABEL org.opencontainers.image.title=hostlane \
      org.opencontainers.image.description="A Kubernetes network plugin that moves pod-to-pod TCP onto host sockets" \
      org.opencontainers.image.licenses=Apache-2.0
