# Copy into your project, then: docker compose run --rm agent
services:
  agent:
    image: cowfs
    command: [bash]
    stdin_open: true
    tty: true
    devices: [/dev/fuse]
    cap_add: [SYS_ADMIN]
    security_opt: [apparmor=unconfined]
    volumes:
      - .:/workspace
      - store:/var/lib/cowfs

  # With the agent stopped: docker compose run --rm history undo
  history:
    image: cowfs
    entrypoint: [cowfs]
    command: [log]
    profiles: [operator]
    volumes:
      - .:/workspace
      - store:/var/lib/cowfs

volumes:
  store:
