ARG COWFS=localhost/cowfs
FROM ${COWFS}
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates rclone \
 && rm -rf /var/lib/apt/lists/*
COPY keep-in-bucket /usr/local/bin/
HEALTHCHECK NONE
ENTRYPOINT ["/usr/local/bin/keep-in-bucket"]
CMD []
