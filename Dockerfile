# Any Debian-like image with glibc, Python 3.11 or later, and the venv module.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
WORKDIR /source
COPY docker/wheels docker/wheels
COPY docker/install.sh docker/
COPY constraints.txt pyproject.toml README.md ./
COPY kernels kernels
COPY service service
RUN sh docker/install.sh /opt/packwell

FROM ${BASE_IMAGE}
RUN useradd --uid 10001 --user-group --home-dir /var/lib/packwell --shell /usr/sbin/nologin packwell \
    && install -d -o 10001 -g 0 -m 2775 /var/lib/packwell
COPY --from=build /opt/packwell /opt/packwell
COPY docker/healthcheck.py /opt/packwell/healthcheck.py

# Kernels are compiled where they run, so the image holds nothing of the builder's CPU.
ENV PATH=/opt/packwell/bin:/usr/local/bin:/usr/bin:/bin \
    PACKWELL_HOST=0.0.0.0 \
    PACKWELL_PORT=8080 \
    PACKWELL_GRPC_PORT=8081 \
    PACKWELL_STORE=/var/lib/packwell/store \
    PACKWELL_CODE_CACHE=/var/lib/packwell/code

# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# Temporary files go to the working directory when /tmp is read-only.
WORKDIR /var/lib/packwell
VOLUME /var/lib/packwell
EXPOSE 8080 8081
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s CMD ["python", "-S", "/opt/packwell/healthcheck.py"]
STOPSIGNAL SIGTERM
ENTRYPOINT ["packwell"]
CMD ["serve"]
