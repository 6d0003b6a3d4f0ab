# From the top of the checkout: docker build -f deploy/Dockerfile -t voxelgram .
FROM python:3.13-slim
COPY pyproject.toml README.md LICENSE /opt/voxelgram/
COPY src /opt/voxelgram/src
# The demo makes numba compile now, so that containers start at once.
RUN pip install --no-cache-dir "/opt/voxelgram[preprocess]" \
    && voxelgram demo --quiet --out /tmp/demo \
    && rm -rf /tmp/demo /root/.cache
ENV HOME=/tmp
ENTRYPOINT ["voxelgram"]
