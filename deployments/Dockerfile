# A CPU image. From the repository's root:
#   docker build --file deployments/Dockerfile --build-arg TORCH_INDEX_URL=URL --tag nightrec .
# URL is the package index that serves torch's CPU build: see PyTorch's install page, or your mirror.
ARG BASE=python:3.15-slim

FROM ${BASE} AS build
ARG TORCH_INDEX_URL
ARG EXTRAS=all
ENV PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt .
RUN python -m venv /opt/nightrec \
    && /opt/nightrec/bin/pip install --no-deps --constraint constraints.txt \
        --index-url "${TORCH_INDEX_URL:?Give --build-arg TORCH_INDEX_URL}" torch
COPY pyproject.toml README.md ./
COPY deployments deployments
COPY flows flows
COPY recmodels recmodels
COPY schemas schemas
COPY tasks tasks
RUN /opt/nightrec/bin/pip install --constraint constraints.txt ".[${EXTRAS}]"

FROM ${BASE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/nightrec /opt/nightrec
ENV PATH=/opt/nightrec/bin:$PATH
# Only /tmp has to be writable.
ENV HOME=/nonexistent
USER 65534:65534
ENTRYPOINT ["nightrec"]
