FROM python:3.11-slim-bookworm

# The compilers let a worker build llama-server for the CPU that it runs on.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends build-essential cmake ninja-build \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home trimtab \
    && install -d -o trimtab /data /cache

WORKDIR /source
COPY . .
# The wheel stays in the image, for the Kubernetes Job to copy into an engine's own.
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel . \
    && cp constraints.txt /wheel/ \
    && pip install --no-cache-dir --constraint constraints.txt /wheel/*.whl

USER 1000
WORKDIR /data
ENV TRIMTAB_HOME=/data TRIMTAB_CACHE=/cache
EXPOSE 8700 8701
ENTRYPOINT ["trimtab"]
CMD ["serve", "--host", "0.0.0.0"]
