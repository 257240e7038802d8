FROM python:3.11-slim

# PyTorch's own CPU build: its default one brings gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1 NUMBA_CACHE_DIR=/home/hogwild/.numba
COPY constraints.txt /src/
RUN pip install --constraint /src/constraints.txt --index-url "$TORCH_INDEX" torch

ARG EXTRAS=""
COPY . /src
RUN pip install --constraint /src/constraints.txt "/src${EXTRAS:+[$EXTRAS]}" \
    && useradd --create-home --uid 1000 hogwild \
    && install -d -o hogwild /data

USER hogwild
WORKDIR /home/hogwild
# Compiles the kernels now, for every kind of CPU, so that no container has to.
RUN python -m hogwild.engine.calls.everything
CMD ["hogwild", "--help"]
