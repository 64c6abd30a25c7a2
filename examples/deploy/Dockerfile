# From the root of a clone:
#   docker build -f examples/deploy/Dockerfile -t autodeploy .
#   docker build -f examples/deploy/Dockerfile -t autodeploy:gpu --target gpu .
# The GPU image has never been built. docs/serving/deploying.md says what has been checked.
ARG PYTHON=3.12
ARG TORCH="torch==2.13.0 torchvision==0.28.0"

FROM python:${PYTHON}-bookworm AS wheel
WORKDIR /source
COPY . .
RUN make wheel

FROM python:${PYTHON}-slim-bookworm AS base
# KubeRay's probes may run wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 tini wget \
    && rm -rf /var/lib/apt/lists/*
# Downloads and all that start-up compiles go below the home folder, so one volume keeps them.
RUN useradd --uid 1000 --create-home --home-dir /cache autodeploy
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
EXPOSE 8000
# As process 1, the server would ignore SIGTERM until its model has loaded.
ENTRYPOINT ["tini", "--", "autodeploy", "serve", "--host", "0.0.0.0"]

# PyPI's build of PyTorch brings CUDA's libraries. Triton needs a C compiler at run time.
FROM base AS gpu
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
ARG TORCH
RUN pip install ${TORCH}
ARG EXTRAS=vision
RUN --mount=from=wheel,source=/source/dist,target=/dist pip install "$(echo /dist/*.whl)[${EXTRAS}]"
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM base AS cpu
ARG TORCH
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --index-url "${TORCH_INDEX}" ${TORCH}
ARG EXTRAS=vision
RUN --mount=from=wheel,source=/source/dist,target=/dist pip install "$(echo /dist/*.whl)[${EXTRAS}]"
USER 1000
