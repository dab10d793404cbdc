# BASE is any Debian or Ubuntu image whose python3 is 3.11 or newer, such as the one that holds your agent.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS runtime
USER root
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends diffutils fuse3 python3 \
 && rm -rf /var/lib/apt/lists/*

FROM runtime AS build
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      gcc libc6-dev libfuse3-dev pkg-config python3-dev python3-venv \
 && /usr/bin/python3 -m venv /opt/cowfs
WORKDIR /source
# pyfuse3 is compiled here, in a layer that a change to the source leaves alone.
COPY pyproject.toml .
RUN /usr/bin/python3 -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
print(*project["dependencies"], *project["optional-dependencies"]["mcp"], sep="\n")' > requirements.txt \
 && /opt/cowfs/bin/pip install --no-cache-dir -r requirements.txt
COPY README.md .
COPY cowfs cowfs
RUN /opt/cowfs/bin/pip install --no-cache-dir '.[mcp]'

FROM runtime
COPY --from=build /opt/cowfs /opt/cowfs
RUN ln -s /opt/cowfs/bin/cowfs /usr/local/bin/cowfs
ENV COWFS_STORE=/var/lib/cowfs/store
VOLUME /var/lib/cowfs
WORKDIR /workspace
# The kernel never answers statfs from its cache, so this reaches the daemon.
HEALTHCHECK --interval=15s --timeout=10s CMD findmnt --types fuse.cowfs . && stat --file-system .
ENTRYPOINT ["/usr/local/bin/cowfs", "entrypoint", "--"]
CMD ["bash"]
