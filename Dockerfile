# The server, without PyTorch. See docs/deployment.md.

# Any glibc image whose python3 is 3.11 or newer and has venv.
ARG BASE=docker.io/library/python:3.11-slim-bookworm


FROM ${BASE} AS dependencies
ARG DEVICE=cpu
# The wheel that reads HEIC is under GPL 2.0. HEIC=no leaves it out.
ARG HEIC=yes
ARG DICOM=no
# For s3://, gs:// and az://, and for OpenTelemetry.
ARG STORES=yes
ARG TRACES=yes
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# pip gets a separate environment, so that it isn't shipped in the server's.
RUN python3 -m venv /opt/pip && python3 -m venv --without-pip /opt/conceptserve
WORKDIR /source
COPY pyproject.toml deploy/image_requirements.py ./
RUN python3 image_requirements.py "${DEVICE}" --heic "${HEIC}" --dicom "${DICOM}" \
        --stores "${STORES}" --traces "${TRACES}" > requirements.txt \
    && /opt/pip/bin/pip --python /opt/conceptserve/bin/python install \
        --only-binary :all: --requirement requirements.txt


FROM dependencies AS package
COPY . .
RUN /opt/pip/bin/pip --python /opt/conceptserve/bin/python install --no-deps --root /package .


FROM ${BASE}
ARG DEVICE=cpu
# Two layers, so that a change of code doesn't ship the libraries again.
COPY --from=dependencies /opt/conceptserve /opt/conceptserve
COPY --from=package /package/opt/conceptserve /opt/conceptserve
WORKDIR /models
# Set the device explicitly, so that a CUDA image without a GPU fails instead of serving slowly.
# GKE mounts the NVIDIA driver at /usr/local/nvidia, and leaves it to the image to look there.
ENV PATH=/opt/conceptserve/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    ORT_DISABLE_TELEMETRY=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    CONCEPTSERVE_DEVICE=${DEVICE} \
    CONCEPTSERVE_DIRECTORY=/models \
    CONCEPTSERVE_HOST=0.0.0.0 \
    CONCEPTSERVE_HTTP_PORT=8000 \
    CONCEPTSERVE_GRPC_PORT=8001 \
    CONCEPTSERVE_METRICS_PORT=8002
# A numeric user, since Kubernetes can't verify runAsNonRoot from a name.
USER 65532:65532
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --timeout=5s --start-period=2m CMD ["python3", "-I", "-S", "-c", \
    "import os, urllib.request as http; \
    get = http.build_opener(http.ProxyHandler({})).open; \
    server = 'http://127.0.0.1:' + os.environ['CONCEPTSERVE_METRICS_PORT']; \
    get(server + '/healthz'); get(server + '/readyz')"]
ENTRYPOINT ["conceptserve"]
CMD ["serve"]
