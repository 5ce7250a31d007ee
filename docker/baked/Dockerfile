# An image that serves a fixed set of models from a read-only, hard-finalized store.
# The build context is the model folder:
#   docker build --tag my-models --file docker/baked/Dockerfile path/to/models
ARG PACKWELL_IMAGE=packwell

FROM ${PACKWELL_IMAGE} AS pack
# The CPUs that the image will meet. Any other still works, after packing and compiling at each start.
ARG TARGETS="avx512 avx2"
COPY --chown=10001:10001 . /models
# Kernels are compiled for each target, and the loops round them for any CPU.
ENV NUMBA_CPU_NAME=generic
RUN mkdir /tmp/code && PACKWELL_CODE_CACHE=/tmp/code packwell pack --store /tmp/store --models /models \
    --finalize hard $(printf -- '--target %s ' ${TARGETS})

# The ONNX files stay behind: the store holds each of their tensors once.
FROM ${PACKWELL_IMAGE}
COPY --from=pack --chown=0:0 /tmp/store /opt/packwell-store
COPY --from=pack --chown=0:0 /tmp/code /opt/packwell-code
ENV PACKWELL_STORE=/opt/packwell-store \
    PACKWELL_CODE_CACHE=/opt/packwell-code \
    NUMBA_CPU_NAME=generic \
    PACKWELL_READ_ONLY=true \
    PACKWELL_SCRATCH=/var/lib/packwell/scratch
