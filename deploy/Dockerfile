# From the repository's root: docker build --file=deploy/Dockerfile --tag=expertd .
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS build
COPY . /source
RUN /source/scripts/bundle /opt/expertd && rm /opt/expertd/bin/expertd_tests

# The CUDA runtime is linked statically, and the container toolkit mounts the driver.
FROM ubuntu:24.04
COPY --from=build /opt/expertd /opt/expertd
ENV PATH=/opt/expertd/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute
USER 65532:65532
ENTRYPOINT ["expertd"]
