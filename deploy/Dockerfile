# From the repository's root: docker build -f deploy/Dockerfile -t draftgate .
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:25.10-py3
FROM ${TRITON_IMAGE}

# Add tensorrt to serve compiled engines.
ARG EXTRAS=cuda,openai
COPY . /opt/draftgate
RUN pip install --no-cache-dir -c /opt/draftgate/constraints.txt "/opt/draftgate[${EXTRAS}]"

RUN useradd --create-home --uid 10001 draftgate
USER 10001
ENV HOME=/home/draftgate

EXPOSE 8000 8001 8002 9000
HEALTHCHECK --start-period=20m --interval=10s CMD ["draftgate", "health"]
# Inside a container, loopback would be reachable by nobody. So it starts only with DRAFTGATE_API_KEY,
# --keys or --allow-anonymous.
ENTRYPOINT ["draftgate", "serve", "--host", "0.0.0.0", "--openai-port", "9000"]
