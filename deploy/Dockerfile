# From the project's root:
#   docker build -f deploy/Dockerfile -t forebay:0.2.0 .
#   docker build -f deploy/Dockerfile -t forebay:0.2.0-python --target python .

# The runtime images need a glibc at least as new as the build image's.
ARG BUILD_IMAGE=docker.io/library/rust:1.95-bookworm
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian12
ARG PYTHON_IMAGE=docker.io/library/python:3.12-slim-bookworm

FROM scratch AS source
COPY . /src

FROM ${BUILD_IMAGE} AS build-binary
COPY --from=source /src /src
WORKDIR /src
RUN cargo build --locked --release --bin forebay

FROM ${BUILD_IMAGE} AS build-wheel
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv \
    && python3 -m venv /venv && /venv/bin/pip install "maturin>=1.9.4,<2"
COPY --from=source /src /src
WORKDIR /src
RUN /venv/bin/maturin build --release --out /out

# To package what is already built, replace these: --build-context binary=FOLDER, or wheel=FOLDER.
FROM scratch AS binary
COPY --from=build-binary /src/target/release/forebay /

FROM scratch AS wheel
COPY --from=build-wheel /out /

# For trainers, and for workers that run Python functions. Extend it with your own modules.
FROM ${PYTHON_IMAGE} AS python
RUN --mount=from=wheel,target=/wheels python -m pip install --no-cache-dir /wheels/*.whl
ENV FOREBAY_CACHE=/tmp/forebay PYTHONUNBUFFERED=1
WORKDIR /data
USER 65532:65532
ENTRYPOINT ["forebay"]

FROM ${RUNTIME_IMAGE} AS runtime
LABEL org.opencontainers.image.title=forebay org.opencontainers.image.licenses=Apache-2.0
COPY --from=binary /forebay /usr/local/bin/forebay
COPY LICENSE /usr/share/doc/forebay/LICENSE
ENV FOREBAY_CACHE=/tmp/forebay
# Without --allow, jobs may read the working folder, so it must not be one that holds secrets.
WORKDIR /data
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
ENTRYPOINT ["forebay"]
