# From the repository's root:
#   docker build --file=deploy/Dockerfile --tag=expertd .
#   docker build --file=deploy/Dockerfile --tag=expertd-download --target=download .
#   docker build --file=deploy/Dockerfile --tag=expertd-vllm --target=vllm .

FROM python:3.14-slim AS download
RUN pip install --no-cache-dir huggingface_hub==2.10.0
COPY deploy/download.py /opt/download.py
USER 65532:65532
ENTRYPOINT ["python", "/opt/download.py"]

FROM gcc:16-trixie AS build
COPY --from=nvidia/cuda:13.0.1-devel-ubuntu24.04 /usr/local/cuda-13.0 /usr/local/cuda
SHELL ["/bin/bash", "-euo", "pipefail", "-c"]
WORKDIR /source
# The packages come first, so that their layer outlives a change to the code.
COPY scripts/common.sh scripts/
RUN source scripts/common.sh && install_packages "${build_packages[@]}" python3-venv && \
    python3 -m venv /opt/cmake && /opt/cmake/bin/pip install --no-cache-dir 'cmake~=4.4'
ENV PATH=/opt/cmake/bin:/usr/local/cuda/bin:$PATH
COPY . .
RUN source scripts/common.sh && configure -DEXPERTD_TESTS=OFF && scripts/bundle /opt/expertd

# vLLM compiles kernels as it starts, so it keeps nvcc, and the older GCC that nvcc accepts.
FROM build AS vllm
RUN source scripts/common.sh && install_packages python3-dev && \
    python3 -m venv /opt/vllm && /opt/vllm/bin/pip install --no-cache-dir '.[vllm]'
ENV PATH=/opt/vllm/bin:$PATH:/usr/local/nvidia/bin CC=/usr/bin/gcc CXX=/usr/bin/g++ HOME=/tmp \
    USER=vllm LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
ENTRYPOINT ["vllm"]

# The CUDA runtime is linked statically, and the container toolkit mounts the driver. GKE mounts it
# in /usr/local/nvidia instead, and does not tell the loader.
FROM debian:trixie-slim
COPY --from=build /opt/expertd/lib /opt/expertd/lib
COPY --from=build /opt/expertd/bin/expertd /opt/expertd/bin/expertctl /opt/expertd/bin/
ENV PATH=/opt/expertd/bin:$PATH LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute
USER 65532:65532
ENTRYPOINT ["expertd"]
