# Builds the .deb, and installs it in an image that has cuBLAS and NCCL but no compiler and no Python.
#
#   docker build -t sluice .
#   docker run -v sluice-models:/var/cache/sluice --gpus all --shm-size 8g -p 127.0.0.1:30000:30000 sluice \
#     serve Qwen/Qwen3-8B --host 0.0.0.0
#
# For the CPU alone, build with --build-arg BUILD_IMAGE=debian:12 --build-arg RUN_IMAGE=debian:12-slim.
ARG BUILD_IMAGE=nvidia/cuda:13.0.0-devel-ubuntu24.04
ARG RUN_IMAGE=nvidia/cuda:13.0.0-runtime-ubuntu24.04

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY . .
RUN ./run package

FROM ${RUN_IMAGE}
# The package's name holds its version.
# hadolint ignore=DL3008
RUN --mount=from=build,source=/source/build/packages,target=/packages \
    apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends /packages/sluice_*.deb \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --no-log-init --uid 10001 --user-group --create-home --home-dir /var/cache/sluice sluice
# A number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /var/cache/sluice
ENV HF_HOME=/var/cache/sluice
EXPOSE 30000
ENTRYPOINT ["sluice"]
CMD ["serve", "--host", "0.0.0.0"]
