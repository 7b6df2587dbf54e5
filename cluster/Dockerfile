# docker build -f cluster/Dockerfile -t ccl .
# docker run --gpus all --ipc=host -v /data:/data:ro -v "$PWD/runs:/runs" ccl \
#     ccl train --recipe cub/resnet50 --data /data/CUB_200_2011 --out /runs/cub
#
# The wheels bring CUDA's libraries, and the host its driver. Triton and torch.compile need the C compiler.
FROM python:3.12-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ openssh-client pdsh \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/ccl
COPY pyproject.toml setup.py README.md ./
COPY ccl ccl
COPY kernels kernels
COPY tune tune
RUN pip install --no-cache-dir .
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["ccl", "doctor"]
