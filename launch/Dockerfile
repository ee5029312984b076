# From the top of the checkout:
#     docker build -f launch/Dockerfile -t IMAGE .                           for TPUs
#     docker build -f launch/Dockerfile -t IMAGE --build-arg EXTRA=cuda .    for GPUs
FROM python:3.14-slim
ARG EXTRA=tpu
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore UV_COMPILE_BYTECODE=1
RUN pip install uv==0.14.1
WORKDIR /source

# The dependencies have a layer of their own, which a change to the code does not rebuild.
COPY pyproject.toml .
RUN uv pip install --system --no-cache --extra "$EXTRA" -r pyproject.toml
COPY . .
RUN uv pip install --system --no-cache --no-deps .

WORKDIR /work
# With no shell in between, SIGTERM reaches the trainer, which saves.
ENTRYPOINT ["pretrain"]
