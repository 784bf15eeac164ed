# From the checkout's root: docker build -f deploy/Dockerfile --target gateway|cpu|cuda .

FROM python:3.11.14-slim-bookworm@sha256:65a93d69fa75478d554f4ad27c85c1e69fa184956261b4301ebaf6dbb0a3543d AS base
ENV PATH=/opt/tilewire/bin:$PATH HF_HOME=/models/huggingface PIP_NO_CACHE_DIR=1
RUN useradd --uid 10001 --user-group --create-home tilewire \
    && install -d -o tilewire -g tilewire /models
ENTRYPOINT ["tilewire"]

# Dependencies come before the source, so that a change of it rebuilds only Tilewire.
FROM base AS pins
RUN python -m venv /opt/tilewire
WORKDIR /source
COPY constraints.txt pyproject.toml ./
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*p['dependencies'], *p['optional-dependencies']['tracing'], sep='\n')" \
    | grep -v '^torch' > without-torch.txt


FROM pins AS gateway-build
RUN pip install -c constraints.txt -r without-torch.txt
COPY . .
RUN pip install --no-deps .

FROM base AS gateway
COPY --from=gateway-build /opt/tilewire /opt/tilewire
USER 10001:10001


FROM pins AS compilers
RUN apt-get update && apt-get install -y --no-install-recommends g++ git

FROM compilers AS cpu-build
RUN pip install -c constraints.txt --extra-index-url https://download.pytorch.org/whl/cpu \
    "$(grep ^torch== constraints.txt)+cpu"
RUN pip install -c constraints.txt -r without-torch.txt
COPY . .
RUN pip install --no-deps .

FROM base AS cpu
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=cpu-build /opt/tilewire /opt/tilewire
USER 10001:10001


# Only its compiler is used: torch's wheels bring the libraries, and the node the driver.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04@sha256:5dc1bca23d05bd37b011be68ec470c03b403a5da07ec3a86e41af9470e9d0cc6 AS toolkit

FROM compilers AS cuda-build
COPY --from=toolkit /usr/local/cuda-13.0 /usr/local/cuda
RUN pip install -c constraints.txt --extra-index-url https://download.pytorch.org/whl/cu130 \
    "$(grep ^torch== constraints.txt)+cu130"
# flash-attn has no wheel for this torch. Each job needs up to 10 GB of memory.
# It holds torch at 2.13: it compiles as C++17, which the headers of 2.14 refuse.
ARG MAX_JOBS=4 FLASH_ATTN_CUDA_ARCHS="80;90;100;120"
RUN pip install -c constraints.txt einops==0.8.1 ninja==1.13.0 packaging psutil wheel==0.45.1 \
    && CUDA_HOME=/usr/local/cuda FLASH_ATTENTION_FORCE_BUILD=TRUE \
    pip install -c constraints.txt --no-build-isolation flash-attn==2.8.3
RUN pip install -c constraints.txt -r without-torch.txt
COPY . .
RUN pip install --no-deps .

FROM base AS cuda
# Triton compiles its launchers at run time, and NCCL loads the verbs for InfiniBand.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
COPY --from=cuda-build /opt/tilewire /opt/tilewire
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
