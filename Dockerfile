ARG BASE_IMAGE=python:3.14-slim-trixie

FROM ${BASE_IMAGE} AS build
# Another index for torch and torchvision, such as PyTorch's CPU or CUDA 12 index.
ARG TORCH_INDEX_URL=""
ARG PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY pyproject.toml ./
COPY deploy/constraints.txt deploy/install.sh deploy/
# The import fails if the two are not built for each other.
RUN python3 -m venv /opt/mixserve \
    && deploy/install.sh /opt/mixserve/bin/python torch torchvision \
    && /opt/mixserve/bin/python -c "import torchvision"
COPY . .
RUN deploy/install.sh /opt/mixserve/bin/python .

FROM ${BASE_IMAGE}
# A Hub model named here is downloaded into the image, so that it starts offline.
ARG MODEL=mixer-cifar10
# Huge pages halve the decoding of a large image.
# GKE mounts the NVIDIA driver at /usr/local/nvidia, and leaves finding it to the image.
ENV PATH=/opt/mixserve/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    GLIBC_TUNABLES=glibc.malloc.hugetlb=1 \
    HF_HOME=/cache/huggingface \
    MIXSERVE_CACHE_DIR=/cache/mixserve \
    MIXSERVE_HOST=0.0.0.0 \
    MIXSERVE_MODEL=${MODEL} \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build /opt/mixserve /opt/mixserve
RUN useradd --uid 10001 --user-group --home-dir /cache mixserve \
    && install --directory --owner mixserve --group mixserve /cache
USER 10001:10001
RUN mixserve summary > /dev/null
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=5m \
    CMD ["python3", "-c", "import http.client as h, os, sys; c = h.HTTPConnection('127.0.0.1', int(os.getenv('MIXSERVE_PORT', 8000))); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["mixserve"]
CMD ["serve"]
