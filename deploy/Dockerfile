# From the top of the repository: docker build -f deploy/Dockerfile -t bigfkc:0.3.0 .
FROM python:3.11-slim-bookworm

COPY . /src
RUN pip install --no-cache-dir --constraint /src/deploy/constraints.txt "/src[all]" \
    && useradd --uid 10001 --create-home bigfkc

# rasterio's wheels expect the system's expat, which the slim image leaves out.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends libexpat1 && rm -rf /var/lib/apt/lists/*

USER 10001
WORKDIR /home/bigfkc
# Code is compiled for the CPU that it runs on, so the cache cannot be built into the image.
ENV NUMBA_CACHE_DIR=/tmp/numba
ENTRYPOINT ["bigfkc"]
CMD ["--help"]
