# An image for the head and the workers. From the root of the checkout:
#
#   docker build --file deploy/Dockerfile --tag REGISTRY/raysim:0.4.0 .
#
# PyTorch's wheel brings CUDA's libraries, and the node gives the driver. It needs a card of compute capability 7.5 or
# more, such as a T4. Python must have the submitter's version.
FROM python:3.11-slim-bookworm

# KubeRay's probes call wget. PyTorch builds some CUDA kernels with a C compiler, and raysim its kernels for CPUs.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/raysim
COPY pyproject.toml README.md tested-versions.txt ./
COPY raysim raysim
COPY configs configs
COPY tune tune
RUN pip install --no-cache-dir --constraint tested-versions.txt ".[peft,timm]"

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
# GKE mounts the driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=/usr/local/nvidia/bin:$PATH
ENV RAY_USAGE_STATS_ENABLED=0
