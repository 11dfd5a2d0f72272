# A slim image in which torch-otel has its C++ extension, although the image has no compiler.
# From the root of a clone: docker build -f examples/Dockerfile .
FROM pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime AS base
COPY . /src
RUN pip install --no-cache-dir /src
ENV TORCH_OTEL_CACHE_DIR=/opt/torch-otel

FROM base AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN torch-otel doctor

FROM base
COPY --from=build /opt/torch-otel /opt/torch-otel
USER 10001
CMD ["torch-otel", "run", "train.py"]
