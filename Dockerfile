# docker build -t opserve .                       the CPU image
# docker build -t opserve:cuda --target cuda .    CUDA and cuDNN come as wheels; the host gives the driver
#
# Any glibc image whose python3 is 3.11 or later and has the venv module will do as the base.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# pip stays outside the environment that is shipped.
RUN python3 -m venv /opt/pip && python3 -m venv --without-pip /opt/opserve
COPY deploy/image/requirements.txt /source/
# Then drop what Python never loads: test suites, C++ sources, and the engine's second copy, for C programs.
RUN /opt/pip/bin/pip --python /opt/opserve/bin/python install --no-deps -r /source/requirements.txt \
    && cd /opt/opserve/lib/*/site-packages \
    && find numpy -type d -name tests -prune -exec rm -r {} + \
    && rm -rf onnx/backend/test simdjson/*.cpp simdjson/*.h onnxruntime/capi/libonnxruntime.so.*
COPY pyproject.toml README.md /source/
COPY opserve /source/opserve
COPY runtime /source/runtime
COPY service /source/service
RUN /opt/pip/bin/pip --python /opt/opserve/bin/python install --no-deps /source \
    && /opt/pip/bin/pip --python /opt/opserve/bin/python check

FROM build AS build-cuda
COPY deploy/image/requirements-cuda.txt /source/
# Both builds of onnxruntime own the same files, so one must go before the other comes.
RUN /opt/pip/bin/pip --python /opt/opserve/bin/python uninstall --yes onnxruntime \
    && /opt/pip/bin/pip --python /opt/opserve/bin/python install --no-deps -r /source/requirements-cuda.txt

FROM ${BASE_IMAGE} AS serving
RUN install -d -o 10001 -g 10001 /data
ENV PATH=/opt/opserve/bin:/usr/local/bin:/usr/bin:/bin \
    HOME=/tmp \
    OPSERVE_HOST=0.0.0.0 \
    OPSERVE_PORT=8000 \
    OPSERVE_STORE=/data
# The server writes to /data and /tmp only, so the rest may be read-only.
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s CMD ["python", "-S", "-c", \
    "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['OPSERVE_PORT'])); c.request('GET', '/v2/health/ready'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["opserve"]
CMD ["serve"]

FROM serving AS cuda
# GKE mounts the driver at /usr/local/nvidia, and does not tell the loader.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=build-cuda /opt/opserve /opt/opserve

FROM serving AS cpu
COPY --from=build /opt/opserve /opt/opserve
