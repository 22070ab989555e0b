FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /src
COPY scripts scripts
RUN scripts/setup build
COPY . .
RUN make build && deploy/image/layout /image

# Only hostlane's programs and the libraries that they load.
FROM scratch
COPY --from=build /image /
ENV PATH=/usr/bin
LABEL org.opencontainers.image.title=hostlane \
      org.opencontainers.image.description="A Kubernetes network plugin that moves pod-to-pod TCP onto host sockets" \
      org.opencontainers.image.licenses=Apache-2.0
