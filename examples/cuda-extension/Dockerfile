# A manylinux image with nvcc, made from two images of your choice.
ARG CUDA_IMAGE
ARG MANYLINUX_IMAGE

FROM ${CUDA_IMAGE} AS cuda

FROM ${MANYLINUX_IMAGE}
COPY --from=cuda /usr/local/cuda/ /usr/local/cuda/
ENV PATH=/usr/local/cuda/bin:$PATH
