# From the repository's root: docker build -f deploy/Dockerfile -t esfusion:0.2.0 .
FROM python:3.13-slim-trixie AS build

# Such as "aws,otel" or "embed".
ARG EXTRAS=""
WORKDIR /src
COPY pyproject.toml README.md ./
COPY esfusion esfusion
# The package is this folder, which has no version to pin.
# hadolint ignore=DL3013
RUN python -m venv --without-pip /opt/esfusion \
    && pip --python /opt/esfusion/bin/python install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

FROM python:3.13-slim-trixie

COPY --from=build /opt/esfusion /opt/esfusion
COPY deploy/health.py /opt/esfusion/health.py
# Only /tmp need be writable. Downloaded models go there too, unless a volume is mounted at HF_HOME.
ENV PATH=/opt/esfusion/bin:$PATH HF_HOME=/tmp/models
# ONNX Runtime, in the embed extra, would report its use to Microsoft.
ENV ORT_DISABLE_TELEMETRY=1
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 9201
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["python", "-IS", "/opt/esfusion/health.py", "9201"]
# The container's arguments are further options. A later --host or --port wins, and `listen` in a config does not.
ENTRYPOINT ["esfusion", "serve", "--host", "0.0.0.0", "--port", "9201"]
